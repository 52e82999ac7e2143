"""NeRFool against the released MVSGaussian, on a scene of any size and aspect ratio.

    python -m nerfool_jax.attack --config capture --config.scene.path=my_scene

`nerfool reconstruct` writes such a scene; see docs/own-captures.md.
"""

from nerfool_jax.config import defaults


def get_config(variant=""):
    config = defaults(variant)
    config.scene.path = "llff/fern"
    config.scene.size = (640,)
    config.scene.num_sources = 3
    config.scene.view_margins = (1.0, 1.0)
    config.model.weights = "mvsgaussian/released"
    config.attack.rays = 0  # A step renders the whole image, so the loss covers every pixel.
    config.attack.smoothing = 0.0
    return config
