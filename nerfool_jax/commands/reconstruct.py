"""The `reconstruct` command: turns photographs or a video into a COLMAP scene."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.reconstruction.photographs import import_photographs, list_photographs
from nerfool_jax.reconstruction.structure_from_motion import estimate_models
from nerfool_jax.reconstruction.unposed_images import UnposedImage, write_working_copy
from nerfool_jax.reconstruction.video_frames import extract_frames
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.scenes.formats.colmap import import_pycolmap
from nerfool_jax.scenes.image_io import MIN_SIDE
from nerfool_jax.storage.atomic_write import (
    STAGING_PREFIX,
    move_into,
    remove_files,
    staging_directory,
)

FORMAT_VERSION = 1
RECORD_FILE = "reconstruction.json"
MIN_VIEW_COUNT = 4  # A test view and three source views.
MIN_RELATIVE_SIDE = 1 / 4  # A scene has the resolution of its smallest view.
CAPTURE_ADVICE = (
    "Capture a static, textured scene in sharp views that overlap by two thirds, and move the "
    "camera between them instead of only turning it."
)


@dataclasses.dataclass(frozen=True)
class ReconstructionRecord:
    """The contents of `RECORD_FILE`.

    Attributes:
        registered: For each file in `images/`, its original name or its timestamp in the video.
        unregistered: The reason why an image has no pose, by its original name or timestamp.
        skipped: The reason why an entry of the input directory was not used, by its name.
        rotated_count: The number of registered images with an EXIF rotation.
        camera_count: The number of distinct intrinsics.
        point_count: The number of sparse points.
        reprojection_error: The mean over those points, in pixels of `images/`.
        seed: The seed of RANSAC.
    """

    registered: dict[str, str]
    unregistered: dict[str, str]
    skipped: dict[str, str]
    rotated_count: int
    camera_count: int
    point_count: int
    reprojection_error: float
    seed: int


def reconstruct_scene(
    input_path: Path, output_directory: Path, max_frame_count: int, seed: int, listener: Listener
) -> ReconstructionRecord:
    """Writes `images/`, `sparse/0` and `RECORD_FILE` to `output_directory`, or none of them.

    Args:
        input_path: A directory of photographs, or a video file. It is only read.
        output_directory: A new or empty directory.
        max_frame_count: The maximum number of frames to extract from a video.
        seed: The seed of RANSAC.
        listener: Receives the progress.
    """
    if not (input_path.is_dir() or input_path.is_file()):
        raise UserError(f"{input_path} does not exist. Pass a directory of photographs or a video.")
    _check_directory_empty(output_directory)
    files, skipped = list_photographs(input_path, RECORD_FILE) if input_path.is_dir() else ([], {})
    import_pycolmap()
    with staging_directory(output_directory, output_directory) as staging:
        scene, working_directory = staging / "scene", staging / "working"
        image_directory, model_directory = scene / "images", scene / "sparse" / "0"
        for directory in (image_directory, model_directory, working_directory):
            directory.mkdir(parents=True)
        listener.overall("Reading the input", 0, 2)
        if files:
            origins, rejected = import_photographs(files, input_path, image_directory, listener)
            skipped |= rejected
        else:
            origins = extract_frames(input_path, image_directory, max_frame_count, listener)
        images, rejected = _prepare_images(origins, image_directory, working_directory, listener)
        skipped |= rejected
        if len(images) < MIN_VIEW_COUNT:
            example = "".join(f" Skipped {name}: {skipped[name]}." for name in list(skipped)[-1:])
            raise UserError(
                f"{input_path} has {len(images)} distinct, readable images, but a scene needs "
                f"{MIN_VIEW_COUNT}.{example}\n{CAPTURE_ADVICE}"
            )
        listener.overall(f"Reconstructing {len(images)} images", 1, 2)
        models = estimate_models(images, working_directory, seed, listener)
        if (count := models[0].num_reg_images() if models else 0) < MIN_VIEW_COUNT:
            raise UserError(
                f"{input_path}: only {count} of {len(images)} images could be registered, but a "
                f"scene needs {MIN_VIEW_COUNT}.\n{CAPTURE_ADVICE}"
            )
        record = _make_record(models, images, origins, skipped, seed)
        models[0].write_binary(model_directory)
        # An image without a pose could not be perturbed, and must not be published with the scene.
        unposed_names = origins.keys() - record.registered.keys()
        remove_files((image_directory / name for name in unposed_names), image_directory)
        contents = {"format_version": FORMAT_VERSION} | dataclasses.asdict(record)
        (scene / RECORD_FILE).write_text(json.dumps(contents, indent=2))
        _check_directory_empty(output_directory)
        move_into(scene, output_directory, commit_name="sparse")
    return record


def _check_directory_empty(directory: Path) -> None:
    """Staging directories do not count: they are this run's, or those of a killed run."""
    entries = (entry for entry in directory.glob("*") if not entry.name.startswith(STAGING_PREFIX))
    if directory.is_file() or any(entries):
        raise UserError(f"--output-dir: {directory} is not empty. Choose a new or empty directory.")


def _prepare_images(
    origins: dict[str, str], image_directory: Path, working_directory: Path, listener: Listener
) -> tuple[list[UnposedImage], dict[str, str]]:
    """Returns the usable images, and {origin: reason} for the others."""
    images, skipped = [], {}
    for index, name in enumerate(origins):
        listener.task("Downscaling images", index, len(origins))
        if image := write_working_copy(
            image_directory, name, working_directory / f"{index:04d}.jpg"
        ):
            images.append(image)
        else:
            skipped[origins[name]] = "damaged"
    median_side = np.median([min(image.size) for image in images] or 0)
    min_side = max(MIN_SIDE, MIN_RELATIVE_SIDE * float(median_side))
    reason = f"has a side below {min_side:.0f} pixels, which would limit the scene's resolution"
    skipped |= {origins[image.name]: reason for image in images if min(image.size) < min_side}
    return [image for image in images if min(image.size) >= min_side], skipped


def _make_record(
    models: list[Any],
    images: list[UnposedImage],
    origins: dict[str, str],
    skipped: dict[str, str],
    seed: int,
) -> ReconstructionRecord:
    names, *other_groups = (
        {model.images[image_id].name for image_id in model.reg_image_ids()} for model in models
    )
    reasons = {
        name: f"in a separate group of {len(group)} that does not connect to the largest"
        for group in other_groups
        for name in group
    }
    registered = [image for image in images if image.name in names]
    return ReconstructionRecord(
        registered={image.name: origins[image.name] for image in registered},
        unregistered={
            origins[image.name]: reasons.get(image.name, "too few matches with the other images")
            for image in images
            if image.name not in names
        },
        skipped=skipped,
        rotated_count=sum(image.is_rotated for image in registered),
        camera_count=len({image.camera_key for image in registered}),
        point_count=models[0].num_points3D(),
        reprojection_error=models[0].compute_mean_reprojection_error(),
        seed=seed,
    )
