"""Policies with memory, and running a recurrent network over whole sequences."""
