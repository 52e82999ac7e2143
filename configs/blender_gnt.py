"""NeRFool against GNT on NeRF Synthetic, at 800x800 with four source views.

    python -m nerfool_jax.attack --config configs/blender_gnt.py
    python -m nerfool_jax.attack --config configs/blender_gnt.py:paper

For the checkpoint trained on one scene, add --config.model.weights=gnt/lego.
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    return start_from("blender_ibrnet", variant, model="gnt", paper_views=200)
