"""Fine-tunes GNT on one LLFF scene, with the reference implementation's learning rates.

python -m nerfool_jax.train --config configs/finetune_gnt.py
python -m nerfool_jax.train --config configs/finetune_gnt.py:adversarial
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    config = start_from("llff_gnt", variant)
    config.stride = 2
    config.metrics = ("psnr", "ssim")
    config.train.rays = 2048
    return config
