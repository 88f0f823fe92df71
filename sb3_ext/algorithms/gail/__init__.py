"""GAIL, and its choice of update rule. Its discriminator is in ``imitation``."""
