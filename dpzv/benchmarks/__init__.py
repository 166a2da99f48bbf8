"""Benchmarks of memory, communication and speed. Every ratio is taken within one run of them."""
