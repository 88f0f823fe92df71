"""The registry of algorithms. It imports no class until one is asked for, and so needs neither torch nor SB3."""
