"""A custom threat model, optimizer and defense. This file is also a config.

nerfool attack --config examples/own_parts.py
"""

import optax

import nerfool_jax as nj
from nerfool_jax.config import start_from


class Darkening(nj.LInfinity):
    """Each color may fall by `epsilon` levels, but not rise."""

    def project(self, perturbation, sources):
        return super().project(perturbation.clip(max=0), sources)


def reduce_contrast(images, key):
    """A defense: any differentiable function from (views, height, width, 3) to the same."""
    return 0.05 + 0.9 * images


def get_config(variant=""):
    config = start_from("demo", variant)
    config.attack.custom_threat = lambda attack: Darkening(attack.epsilon, attack.surface)
    config.attack.custom_optimizer = lambda attack: optax.lion(
        attack.epsilon / 255 / 4, weight_decay=0
    )
    config.defense.custom = reduce_contrast
    return config
