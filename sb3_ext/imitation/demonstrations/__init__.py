"""Demonstrations: checking, reading, writing and recording them, and preprocessing them for a model."""
