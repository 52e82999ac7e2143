"""Cameras, rays, poses, trajectories, ray sampling and volume rendering."""
