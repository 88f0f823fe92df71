"""Envs whose simulators run under another Python."""
