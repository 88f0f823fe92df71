"""Data-parallel training: what the ranks exchange in an update, and between rollouts."""
