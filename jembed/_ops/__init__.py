"""Lookups and the other array functions."""
