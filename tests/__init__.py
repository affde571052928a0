"""A package, so that the benchmarks can import the GPU simulator from it."""
