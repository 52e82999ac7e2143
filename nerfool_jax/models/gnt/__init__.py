"""GNT (Varma T et al., ICLR 2023)."""
