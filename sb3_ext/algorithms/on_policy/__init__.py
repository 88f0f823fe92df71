"""PPO, A2C, ACKTR and their Dual forms: one collector, an update rule for each, and two back ends."""
