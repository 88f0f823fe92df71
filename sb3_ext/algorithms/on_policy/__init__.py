"""PPO, A2C and their Dual forms: one collector, an update rule for each, and two back ends."""
