"""IBRNet (Wang et al., CVPR 2021)."""
