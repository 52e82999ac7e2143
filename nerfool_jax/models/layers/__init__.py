"""Flax modules that the architectures share. They are built on `ops`."""
