"""Fine-tunes MVSGaussian's networks on one LLFF scene, with frozen batch norm statistics.

python -m nerfool_jax.train --config configs/finetune_mvsgaussian.py
python -m nerfool_jax.train --config configs/finetune_mvsgaussian.py:adversarial
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    config = start_from("llff_mvsgaussian", variant)
    config.metrics = ("psnr", "ssim")
    config.train.steps = 2000
    config.train.crop = ()
    config.train.rays = 65_536  # The pixels of each rendered image that the loss covers.
    config.train.learning_rate = config.train.encoder_learning_rate = 1e-4
    config.train.halve_every = 0
    config.train.validate_every = 1000
    return config
