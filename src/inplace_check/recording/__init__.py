"""Saves and writes as they happen. The only package that touches private torch names."""
