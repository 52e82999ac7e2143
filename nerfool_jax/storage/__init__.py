"""Atomic writes, the cache, downloads and Orbax I/O."""
