"""Benchmarks: run them from the repository's root with `python -m benchmarks`."""
