"""The off-policy loop and its replay buffers."""
