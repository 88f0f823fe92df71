"""DDPG and its two back ends."""
