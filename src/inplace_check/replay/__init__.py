"""Runs code again without harm: saves and restores state, guards effects, bounds the run."""
