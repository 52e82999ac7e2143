"""Trains GNT from scratch, with IBRNet's dataset mixture and learning rates.

python -m nerfool_jax.train --config configs/pretrain_gnt.py
python -m nerfool_jax.train --config configs/pretrain_gnt.py:adversarial
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    config = start_from("pretrain_ibrnet", variant)
    config.model.network = "gnt"
    config.train.rays = 512
    return config
