"""Adapters that give the envs of other APIs Gymnasium's interface."""
