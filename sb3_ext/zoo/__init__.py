"""RL Zoo-style runs: from YAML to a validated config, and from a config to a trained model in a run folder."""
