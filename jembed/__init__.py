"""Fast embedding tables for JAX on CPUs and GPUs."""
