"""Compares a rewrite with the unchanged code, and gives it a label with its evidence."""
