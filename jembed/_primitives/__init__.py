"""The row operations as JAX primitives, and their operands."""
