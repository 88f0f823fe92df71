"""Plain descriptions that every layer shares. Importing them does not import torch."""
