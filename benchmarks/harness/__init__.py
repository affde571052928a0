"""What the benchmarks share: the contenders, and the race that times them in turns."""
