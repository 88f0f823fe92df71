"""The pool of env workers. Only ``pool`` may import torch, since the workers import the rest."""
