"""Adversarial source views on disk: PNGs, and beside them the arrays that a PNG cannot hold."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.adversarial_views import AdversarialViews
from nerfool_jax.runs.records import read_npz, write_npz, write_png
from nerfool_jax.scenes.image_io import read_rgba_image
from nerfool_jax.storage.atomic_write import atomic_output

IMAGE_DIRECTORY, ARRAY_FILE = "sources", "sources.npz"


def read_source_images(directory: Path, indices: Sequence[int]) -> AdversarialViews:
    """Reads the views `indices`, which are the first of those that were written to `directory`."""
    files = (directory / IMAGE_DIRECTORY / f"{index:03d}.png" for index in indices)
    images = [read_rgba_image(file)[..., :3] for file in files]
    try:
        arrays = read_npz(directory / ARRAY_FILE) if (directory / ARRAY_FILE).exists() else {}
        arrays = {name: array[: len(indices)] for name, array in arrays.items()}
        return AdversarialViews(tuple(indices), np.stack(images), **arrays)
    except (IndexError, TypeError, ValueError) as error:
        raise UserError(
            f"The sources in {directory} are damaged. Run that attack again."
        ) from error


def write_source_images(directory: Path, views: AdversarialViews) -> None:
    """The PNGs appear last and all at once, so their presence implies that of the arrays."""
    optional = {"unrounded": views.unrounded, "camera_to_world": views.camera_to_world}
    if arrays := {name: array for name, array in optional.items() if array is not None}:
        write_npz(directory / ARRAY_FILE, arrays)
    with atomic_output(directory / IMAGE_DIRECTORY) as temporary_path:
        for index, image in zip(views.sources, views.images, strict=True):
            write_png(temporary_path / f"{index:03d}.png", image)
