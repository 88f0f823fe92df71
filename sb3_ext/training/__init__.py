"""The base class of our algorithms, and the on-policy and the off-policy loop."""
