"""Writes the report of `protect`, and words its findings for the report and the console."""

from collections.abc import Mapping, Sequence

import numpy as np

from nerfool_jax.config import Config
from nerfool_jax.runs.directory import RunDirectory
from nerfool_jax.runs.records import Record
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.visualization.color_maps import amplify_perturbation
from nerfool_jax.visualization.report import write_page

MAX_LISTED_FILE_COUNT = 5
LIMITS = (
    "The effect is strongest at the optimized resolution and near the capture's own poses. Only "
    "the listed models and resolutions were measured. Other models, resolutions and choices of "
    "source views, per-scene optimization (NeRF, 3D Gaussian splatting) and purification are not "
    "covered."
)


def describe_files(summary: Record) -> list[str]:
    """Returns sentences on the budget, the codec and the omitted files of protection.json."""
    images, omitted = summary["images"], summary["omitted"]
    size, original_size = (sum(x[key] for x in images) / 1e6 for key in ("bytes", "original_bytes"))
    sentences = [
        f"{len(images)} images differ from the originals by at most "
        f"{max(x['max_change'] for x in images):g} levels after decoding. "
        f"They take {size:,.1f} MB, and the originals {original_size:,.1f} MB."
    ]
    if lossy := [x for x in images if x["max_codec_error"]]:
        rms = np.sqrt(np.mean([x["rms_codec_error"] ** 2 for x in lossy]))
        maximum = max(x["max_codec_error"] for x in lossy)
        sentences.append(
            f"JPEG encoding, with its correction to that budget, leaves {len(lossy)} images "
            f"{rms:.2f} levels (root mean square) from the intended colors, at most {maximum:g}."
        )
    if omitted:
        names = ", ".join(omitted[:MAX_LISTED_FILE_COUNT])
        sentences.append(
            f"{len(omitted)} files could hold clean colors or are not needed, and are not in the "
            f"copy: {names}{', ...' * (len(omitted) > MAX_LISTED_FILE_COUNT)}"
        )
    return sentences


def write_protection_report(
    directory: RunDirectory,
    scene: Scene,
    protected: Scene,
    config: Config,
    summary: Record,
    previews: Sequence[Mapping[str, np.ndarray]],
) -> None:
    """Writes report.html from protection.json's contents and one set of `previews` per score."""
    view = summary["scores"][0]["views"][0]["sources"][0]
    original, perturbed = scene.images_uint8[view], protected.images_uint8[view]
    write_page(
        directory,
        "protect",
        config,
        "protection.html",
        title=f"Protection of {scene.name}",
        reproducible=True,
        warnings=summary["warnings"],
        scores=summary["scores"],
        previews=previews,
        sentences=describe_files(summary),
        limits=LIMITS,
        example={
            "Original": original,
            "Protected": perturbed,
            "Difference, amplified": amplify_perturbation(perturbed, original),
        },
    )
