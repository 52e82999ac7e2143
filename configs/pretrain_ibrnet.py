"""Trains IBRNet from scratch on a mixture of datasets, validating on fern.

    python -m nerfool_jax.train --config configs/pretrain_ibrnet.py
    python -m nerfool_jax.train --config configs/pretrain_ibrnet.py:adversarial

docs/datasets.md lists the sources of the datasets.
"""

from nerfool_jax.config import start_from


def get_config(variant=""):
    config = start_from("llff_ibrnet", variant)
    config.stride = 2
    config.metrics = ("psnr", "ssim")
    config.model.weights = ""
    config.model.network = "ibrnet"
    config.scene.num_sources = 10
    config.train.data = (
        ("data/real_iconic_noface", 0.3, 4),
        ("data/ibrnet_collected_1", 0.175, 2),
        ("data/ibrnet_collected_2", 0.175, 8),
        ("data/spaces_dataset/data/800", 0.15, 1),
        ("data/RealEstate10K-subset/train/frames", 0.15, 1.6),
        ("data/google_scanned_objects", 0.05, 1),
    )
    config.train.crop = (400, 512)  # Google Scanned Objects images are 512 pixels wide.
    config.train.steps = 250_000
    config.train.batch = 8  # The reference averages one example on each of 8 GPUs.
    config.train.rays = 320
    config.train.flip = True
    config.train.learning_rate = 5e-4
    config.train.encoder_learning_rate = 1e-3
    config.train.halve_every = 50_000
    return config
