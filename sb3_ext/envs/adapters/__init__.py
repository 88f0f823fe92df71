"""Envs of other APIs, as Gymnasium's."""
