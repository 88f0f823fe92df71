"""Plain descriptions that every layer shares. Nothing here imports torch."""
