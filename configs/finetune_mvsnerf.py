"""Fine-tunes MVSNeRF's networks on one LLFF scene, so that it still renders from source views.

The reference implementation optimizes one fixed volume instead, which leaves no input to attack.

    python -m nerfool_jax.train --config configs/finetune_mvsnerf.py
    python -m nerfool_jax.train --config configs/finetune_mvsnerf.py:adversarial
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    config = start_from("llff_mvsnerf", variant)
    config.stride = 2
    config.metrics = ("psnr", "ssim")
    config.train.steps = 10_000
    config.train.rays = 1024
    config.train.crop = ()
    config.train.learning_rate = config.train.encoder_learning_rate = 5e-4
    config.train.halve_every = 0
    config.train.validate_every = 2000
    return config
