"""Demonstrations: checking them, their files, recording them, and showing them to a model."""
