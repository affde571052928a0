"""Finds what has changed since a save, and applies that to a copy of the model."""
