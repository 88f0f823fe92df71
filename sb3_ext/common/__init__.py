"""What all algorithms share: the policy of a team, model files and evaluation."""
