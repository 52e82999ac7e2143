"""NeRFool against MVSGaussian on LLFF, with MVSNeRF's size, crop and split, as in its paper.

    python -m nerfool_jax.attack --config configs/llff_mvsgaussian.py
    python -m nerfool_jax.attack --config configs/llff_mvsgaussian.py:paper

Measured results are in docs/attack.md.
"""

from nerfool_jax.config import defaults, start_from


def get_config(variant=""):
    config = start_from("llff_mvsnerf", variant)
    config.scene.source_norm = 2
    config.scene.view_margins = (1.0, 1.0)
    config.model.weights = "mvsgaussian/released"
    config.attack.steps = defaults(variant).attack.steps
    config.attack.rays = 0  # A step renders the whole image, so the loss covers every pixel.
    config.attack.smoothing = 0.0
    return config
