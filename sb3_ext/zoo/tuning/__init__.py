"""Tuning on Optuna. One process keeps the study, and its workers only train."""
