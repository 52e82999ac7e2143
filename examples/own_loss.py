"""A custom objective that desaturates the rendered view. This file is also a config.

    nerfool attack --config examples/own_loss.py
    nerfool audit --config examples/own_loss.py

From Python, pass `objective=jax.tree_util.Partial(grey)` to `nj.run_attack`.
"""

from nerfool_jax.config import start_from


def grey(attacked, clean, progress):
    """Returns the per-ray value to maximize: the negative MSE to the grayscale clean render."""
    target_rgb = clean.rgb.mean(axis=-1, keepdims=True)
    return -((attacked.rgb - target_rgb) ** 2).mean(axis=-1) * attacked.valid


def get_config(variant=""):
    config = start_from("demo", variant)
    config.attack.objective = grey
    return config
