"""NeRFool against IBRNet on DeepVoxels, at 512x512 with four source views.

python -m nerfool_jax.attack --config configs/deepvoxels_ibrnet.py
python -m nerfool_jax.attack --config configs/deepvoxels_ibrnet.py:paper
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    config = start_from("deepvoxels_gnt", variant, model="ibrnet")
    config.model.background = 1
    return config
