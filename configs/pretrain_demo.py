"""Trains the demo model from scratch, on procedural scenes other than the demo scene.

python -m nerfool_jax.train --config configs/pretrain_demo.py
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    config = start_from("demo", variant)
    config.model.weights = ""
    config.model.network = "mvsnerf"
    config.model.options = (
        ("depth", 4),
        ("width", 64),
        ("samples", 48),
        ("planes", 32),
        ("pad", 2),
    )
    config.train.data = (("generated/100-163", 1, 4),)
    config.train.steps = 5000
    config.train.batch = 2
    config.train.rays = 1024
    config.train.crop = ()
    config.train.flip = True
    config.train.learning_rate = config.train.encoder_learning_rate = 3e-3
    config.train.halve_every = 0
    config.train.validate_every = 2500
    return config
