"""DQN: its policies, its Q-function, and parameter noise."""
