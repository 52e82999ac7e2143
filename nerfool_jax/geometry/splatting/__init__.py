"""Differentiable 3D Gaussian splatting (Kerbl et al., SIGGRAPH 2023)."""
