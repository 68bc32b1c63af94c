"""Explains in-place autograd errors in PyTorch."""
