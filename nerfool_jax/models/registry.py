"""The built-in models. To add one, add an entry to `MODELS`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nerfool_jax.models.gnt.network import GNT
from nerfool_jax.models.ibrnet.network import IBRNet
from nerfool_jax.models.mvsgaussian.network import MVSGaussian
from nerfool_jax.models.mvsnerf.network import MVSNeRF
from nerfool_jax.storage.downloads import PublishedFile
from weights_convert import Layout, gnt, ibrnet, mvsgaussian, mvsnerf

DRIVE_URL = "https://drive.google.com/uc?id="
# From the README of VITA-Group/GNT. All except "released" were trained on a single scene.
GNT_DRIVE_IDS = {
    "released": "1YvOJXa5eGpKgoMYcxC2ma7prB1n5UwRn",
    "fern": "15rpT4iUb21JL-IwQxpzNhdu84HByJusP",
    "flower": "11A-L6rRpf4rLyYK296rm9LpaXc57zkx1",
    "fortress": "1WnCpevgpEmWKLYxcgg8emNK9uU_jFzS8",
    "horns": "1Zq4sKLLUgiO74FxqLLW1-PT1ycB-byzG",
    "leaves": "1bBR7Rg-Dx3lfZxEHjkHExjPH4jjdfVzM",
    "orchids": "1976YpBEdHpWpcdtAmSzlCfSku91FyX5O",
    "room": "1WwjchNCtYfF8iNnoxyprvOEI9Ziivgxl",
    "trex": "11ArQm9Wf6mYBLQor9t8Bh8LEGYwCXgXM",
    "chair": "1MD8I2lIKIsYD0FlYZqT_0bGz5ykHOH3A",
    "drums": "1pS0iVrfqaSSO03qg4n4R9_IIXBV6ebGC",
    "ficus": "1cBNWd6UlpkyHAG7K0CbBu5LKR8sxulDr",
    "hotdog": "1TXd-CkYXC-thULyKqbIk2ADrZfYZwISt",
    "lego": "1z2-sAhKskShU3UiQ3zC2ih8lfyvG5Qx-",
    "materials": "1kD_aLM8Jy1mzQ-4KYbHieRIiwuYwNH3P",
    "mic": "1d6ua5e1zWVsXQ1byVDEyyUWd0vov0gSN",
    "ship": "187xCdD35dbfUxBYOQP4WYIQshuheU-z4",
}


class ModelSpec(NamedTuple):
    """A built-in model.

    Attributes:
        network_class: A frozen dataclass that implements `Network` or `ImageNetwork` and `init`,
            and `resample` if it has `samples`.
        layout: The mapping between its PyTorch checkpoints and its Flax parameters.
        published_weights: Weights by variant. `model.weights` accepts "<model>/<variant>".
    """

    network_class: type[Any]
    layout: Layout
    published_weights: Mapping[str, PublishedFile | Path]


# The keys are the values of `model.network`, and are stored in model.json.
MODELS = {
    "ibrnet": ModelSpec(
        IBRNet,
        ibrnet.LAYOUT,
        {
            "released": PublishedFile(
                f"{DRIVE_URL}1wNkZkVQGx7rFksnX7uVX3NazrbjqaIgU", "model_255000.pth"
            )
        },
    ),
    "gnt": ModelSpec(
        GNT,
        gnt.LAYOUT,
        {name: PublishedFile(DRIVE_URL + file_id) for name, file_id in GNT_DRIVE_IDS.items()},
    ),
    "mvsnerf": ModelSpec(
        MVSNeRF,
        mvsnerf.LAYOUT,
        {
            "demo": Path(__file__).parent / "demo_weights",  # Trained by configs/pretrain_demo.py.
            "released": PublishedFile(
                "https://raw.githubusercontent.com/apchenstu/mvsnerf/main/ckpts/mvsnerf-v0.tar",
                sha256="84c2a397760d5e717c21faee9c4f8f8f8a1ba22b378b10971c44f4a0b932c124",
            ),
        },
    ),
    "mvsgaussian": ModelSpec(
        MVSGaussian,
        mvsgaussian.LAYOUT,
        {
            "released": PublishedFile(
                "https://raw.githubusercontent.com/TQTQliu/MVSGaussian/main/"
                "trained_model/mvsgs/dtu_pretrain/latest.pth",
                sha256="f6c61c35df17339b70f6066f6a0041600417d193823775e107acb5bcce4931e8",
            )
        },
    ),
}

PUBLISHED = {
    f"{name}/{variant}": source
    for name, spec in MODELS.items()
    for variant, source in spec.published_weights.items()
}
