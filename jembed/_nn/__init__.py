"""The Flax modules and the NNX optimizer."""
