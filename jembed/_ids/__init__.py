"""Batches of ids and keys, and their validation."""
