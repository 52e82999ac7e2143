"""NeRFool against IBRNet on NeRF Synthetic, at 800x800 with four source views.

python -m nerfool_jax.attack --config configs/blender_ibrnet.py
python -m nerfool_jax.attack --config configs/blender_ibrnet.py:paper
"""

from nerfool_jax.config import BLENDER_SCENES, start_from


def get_config(variant="", model="ibrnet", paper_views=30):
    config = start_from(f"llff_{model}", variant)
    config.scene.path = "blender/lego"
    config.scene.factor = 1
    if variant == "paper":  # The reference also takes the source views from the first test frames.
        test_views = tuple(range(0, paper_views, 8))
        source_views = tuple(view for view in range(paper_views) if view not in test_views)
        config.scene.splits = tuple(
            (name, 300, test_views, source_views) for name in BLENDER_SCENES
        )
    return config
