"""NeRFool against GNT on LLFF, at 1008x756 with four source views.

    python -m nerfool_jax.attack --config configs/llff_gnt.py
    python -m nerfool_jax.attack --config configs/llff_gnt.py:paper

For the checkpoint trained on one scene, add --config.model.weights=gnt/fern.
"""

from nerfool_jax.config import defaults


def get_config(variant=""):
    config = defaults(variant)
    config.scene.path = "llff/fern"
    config.model.weights = "gnt/released"
    config.metrics = ("psnr", "ssim", "lpips")
    if variant == "paper":
        config.stride = 2
        config.attack.rays = 800
        config.attack.jitter = True
    return config
