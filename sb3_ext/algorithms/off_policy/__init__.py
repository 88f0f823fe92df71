"""What our off-policy algorithms share: a base class, and sampling and sizing replay buffers."""
