"""Comparing runs: their curves and scores, statistics over seeds, and figures."""
