"""DQN: its networks, its two back ends, and parameter noise."""
