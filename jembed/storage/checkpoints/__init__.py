"""Writes and reads saves. A delta is a save too, and uses the same files."""
