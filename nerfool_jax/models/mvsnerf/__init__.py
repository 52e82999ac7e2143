"""MVSNeRF (Chen et al., ICCV 2021)."""
