"""What every other package builds on: the registry, errors, checks, and state as plain data. Importing it loads no torch."""
