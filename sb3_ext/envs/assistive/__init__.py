"""Robots that help a person: our own task in MuJoCo, and an adapter for Assistive Gym."""
