"""Attention within the bags of a batch."""
