"""The cache on the device: which key is in which slot, and the swaps that change that."""
