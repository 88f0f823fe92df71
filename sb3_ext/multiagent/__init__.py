"""Multi-agent training: each agent's observations and rewards, shared policies and partners. No training loop is here."""
