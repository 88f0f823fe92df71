"""Playing a trained model: its score, its raw policy, and cross-play."""
