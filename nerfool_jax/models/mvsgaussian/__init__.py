"""MVSGaussian (Liu et al., ECCV 2024)."""
