"""Grids of config fields, and the finished runs that a study compares."""
