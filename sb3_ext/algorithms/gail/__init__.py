"""GAIL: its discriminator, the reward that comes from it, and the algorithm."""
