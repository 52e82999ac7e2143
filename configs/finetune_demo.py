"""Fine-tunes the demo model on the demo scene.

python -m nerfool_jax.train --config configs/finetune_demo.py
python -m nerfool_jax.train --config configs/finetune_demo.py:adversarial
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    config = start_from("demo", variant)
    config.train.steps = 1000
    config.train.batch = 2
    config.train.rays = 1024
    config.train.crop = ()
    config.train.learning_rate = config.train.encoder_learning_rate = 1e-3
    config.train.halve_every = 0
    config.train.save_every = 250
    return config
