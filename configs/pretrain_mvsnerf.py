"""Trains MVSNeRF from scratch with the reference's learning rates, on LLFF scenes instead of DTU.

python -m nerfool_jax.train --config configs/pretrain_mvsnerf.py
python -m nerfool_jax.train --config configs/pretrain_mvsnerf.py:adversarial
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    config = start_from("finetune_mvsnerf", variant)
    config.model.weights = ""
    config.model.network = "mvsnerf"
    # The other datasets have a far depth of 100, which is too large for evenly spaced planes.
    config.train.data = start_from("pretrain_ibrnet").train.data[:3]
    config.train.steps = 180_000
    config.train.batch = 1  # The reference trains on one GPU.
    config.train.crop = (384, 512)
    config.train.validate_every = 5000
    return config
