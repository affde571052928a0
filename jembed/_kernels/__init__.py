"""The row operations in XLA, and the choice of implementation."""
