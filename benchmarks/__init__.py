"""Benchmarks of jembed against its peers. Run `python -m benchmarks --help`."""
