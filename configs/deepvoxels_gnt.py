"""NeRFool against GNT on DeepVoxels, at 512x512 with four source views.

python -m nerfool_jax.attack --config configs/deepvoxels_gnt.py
python -m nerfool_jax.attack --config configs/deepvoxels_gnt.py:paper
"""

from nerfool_jax.config import start_from


def get_config(variant="", model="gnt"):
    config = start_from(f"llff_{model}", variant)
    config.scene.path = "deepvoxels/vase"
    config.scene.factor = 1
    if variant == "paper":  # The reference stops after 30 test frames.
        config.scene.targets = (0, 10, 20)
    return config
