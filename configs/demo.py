"""NeRFool against a small bundled MVSNeRF, on a generated scene. It needs no download.

python -m nerfool_jax.attack --config demo
"""

from nerfool_jax.config import defaults


def get_config(variant=""):
    config = defaults(variant)
    config.scene.path = "generated/0"
    config.scene.targets = (7,)
    config.scene.num_sources = 3
    config.model.weights = "mvsnerf/demo"
    return config
