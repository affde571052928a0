"""Describing, placing, stacking, initializing and finding tables."""
