"""Estimates camera poses for photographs or video frames, with COLMAP."""
