"""Observation and action spaces, and each agent's part in them."""
