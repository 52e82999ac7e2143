"""Perturbs every image of a capture against the released MVSNeRF and MVSGaussian.

    python -m nerfool_jax.protect --config protect --config.scene.path=my_scene

Measured results are in docs/protect.md.
"""

from nerfool_jax.config import defaults


def get_config(variant=""):
    config = defaults(variant)
    config.scene.path = "llff/fern"
    config.scene.size = (128,)
    config.scene.num_sources = 3
    config.scene.view_margins = (0.9, 1.1)
    config.model.weights = "mvsnerf/released"
    config.attack.ensemble = ("mvsgaussian/released",)
    config.attack.steps = 400 if variant == "strong" else 90
    config.attack.rays = 256
    config.attack.step_size = 0.7
    config.attack.beta1 = 0.9  # Consecutive gradients of an image come from different targets.
    config.crop = 0.1  # Both models' protocols omit the border, which few sources see.
    return config
