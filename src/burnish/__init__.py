"""Burnish takes an unmodified PyTorch model and returns a faster one."""
