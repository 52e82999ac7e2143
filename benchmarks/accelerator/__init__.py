"""Checks and benchmarks on a GPU, and estimates without one."""
