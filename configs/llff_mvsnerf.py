"""NeRFool against MVSNeRF on LLFF, by MVSNeRF's protocol: 960x640 with three source views.

    python -m nerfool_jax.attack --config configs/llff_mvsnerf.py
    python -m nerfool_jax.attack --config configs/llff_mvsnerf.py:paper

Measured results are in docs/attack.md.
"""

from nerfool_jax.config import defaults

# The split that Chen et al. published: (scene, view count, test views, source views).
SPLITS = (
    ("fern", 20, (12, 13, 5, 19), (17, 2, 7, 6, 11, 1, 8, 18, 3, 16, 4, 14, 9, 10, 0, 15)),
    ("flower", 34, (20, 6, 22, 5), (12, 29, 11, 4, 31, 13, 15, 30, 10, 27, 14, 19, 28, 3, 18, 21)),
    (
        "fortress",
        42,
        (21, 9, 40, 25),
        (15, 20, 26, 14, 22, 27, 33, 39, 16, 32, 19, 8, 10, 3, 13, 28),
    ),
    (
        "horns",
        62,
        (33, 40, 31, 59),
        (23, 32, 24, 41, 34, 22, 25, 35, 42, 12, 21, 51, 13, 39, 50, 26),
    ),
    ("leaves", 26, (13, 11, 16, 4), (12, 18, 8, 17, 14, 7, 3, 22, 2, 19, 23, 9, 10, 6, 15, 21)),
    ("orchids", 25, (12, 10, 16, 19), (8, 13, 11, 17, 7, 9, 14, 18, 23, 6, 2, 15, 5, 3, 22, 24)),
    ("room", 41, (35, 15, 38, 21), (14, 39, 34, 13, 20, 36, 30, 31, 8, 7, 33, 25, 12, 29, 40, 19)),
    (
        "trex",
        55,
        (20, 21, 53, 22),
        (52, 19, 47, 12, 46, 28, 18, 51, 27, 13, 48, 43, 29, 11, 45, 42),
    ),
)


def get_config(variant=""):
    config = defaults(variant)
    config.scene.path = "llff/fern"
    config.scene.size = (640, 960)
    config.scene.splits = SPLITS
    config.scene.num_sources = 3
    config.scene.source_norm = 1
    config.scene.view_margins = (0.8, 1.2)
    config.model.weights = "mvsnerf/released"
    config.metrics = ("psnr", "ssim", "lpips")
    config.crop = 0.1
    if variant == "strong":
        config.attack.margin = config.crop  # Samples rays only where the metrics are computed.
    elif variant not in ("paper", "quick"):
        config.attack.steps = 100  # At this resolution the loss has not converged at step 64.
    return config
