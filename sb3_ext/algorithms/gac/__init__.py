"""The generative actor-critic."""
