"""Several agents in one env: what each sees and earns, and who acts for whom. Nothing here knows a training loop."""
