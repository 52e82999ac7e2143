"""NeRFool against IBRNet on LLFF, at 1008x756 with four source views.

    python -m nerfool_jax.attack --config configs/llff_ibrnet.py
    python -m nerfool_jax.attack --config configs/llff_ibrnet.py:paper

Measured results are in docs/attack.md.
"""

from nerfool_jax.config import defaults


def get_config(variant=""):
    config = defaults(variant)
    config.scene.path = "llff/fern"
    config.model.weights = "ibrnet/released"
    config.metrics = ("psnr", "ssim", "lpips")
    config.attack.jitter = variant == "paper"
    return config
