"""Optimisers in plain torch. Nothing here needs SB3."""

from sb3_ext.optim.kfac import KFAC

__all__ = ["KFAC"]
