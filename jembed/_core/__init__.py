"""Shared types, checks, warnings and array utilities."""
