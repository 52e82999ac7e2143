"""Fine-tunes IBRNet on one LLFF scene. The `train` defaults match its reference implementation.

python -m nerfool_jax.train --config configs/finetune_ibrnet.py
python -m nerfool_jax.train --config configs/finetune_ibrnet.py:adversarial
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    config = start_from("llff_ibrnet", variant)
    config.stride = 2
    config.metrics = ("psnr", "ssim")
    config.train.rays = 500
    return config
