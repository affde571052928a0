"""Frozen copies of a model."""
