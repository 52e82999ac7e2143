"""Runs COLMAP's feature extraction, matching and incremental mapping, reproducibly.

COLMAP reports no progress from extraction and matching, so both are called in batches.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nerfool_jax.reconstruction.pair_selection import select_largest_features, select_pairs
from nerfool_jax.reconstruction.unposed_images import WORKING_SIDE, UnposedImage
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.scenes.formats.colmap import import_pycolmap

MAX_FEATURE_COUNT = 4096
MAX_THREAD_COUNT = 8  # Each SIFT thread holds its own scale space.
IMAGE_BATCH_SIZE, PAIR_BATCH_SIZE = 16, 128
MIN_CALIBRATION_VIEW_COUNT = 6
MAPPING_OPTIONS = {
    "num_threads": 1,  # Multithreaded bundle adjustment sums in a varying order.
    "min_model_size": 3,
    "mapper": {"init_min_tri_angle": 4},  # Forward-facing captures have no pair at 16 degrees.
}


def estimate_models(
    images: Sequence[UnposedImage], working_directory: Path, seed: int, listener: Listener
) -> list[Any]:
    """Returns `pycolmap.Reconstruction`s by decreasing image count, possibly none.

    They have the names and resolutions of `images`, whose copies are in `working_directory`.
    """
    pycolmap = import_pycolmap()
    pycolmap.logging.minloglevel = pycolmap.logging.FATAL.value
    database = working_directory / "database.db"
    _extract_features(database, images, listener)
    _match_features(database, [image.working_name for image in images], seed, listener)
    models = _map_images(database, len(images), seed, listener)
    for model in models:
        # Calibrates the models that have fewer than `MIN_CALIBRATION_VIEW_COUNT` views.
        pycolmap.bundle_adjustment(model, {"ceres": {"solver_options": {"num_threads": 1}}})
        _restore_names_and_sizes(model, {image.working_name: image for image in images})
    return sorted(models, key=lambda model: -model.num_reg_images())


def _get_thread_count() -> int:
    return min(os.process_cpu_count() or 1, MAX_THREAD_COUNT)


def _extract_features(database: Path, images: Sequence[UnposedImage], listener: Listener) -> None:
    pycolmap = import_pycolmap()
    pycolmap.Database.open(database).close()
    # Importing first fixes the image ids, which extraction assigns in order of completion.
    for camera_key in dict.fromkeys(image.camera_key for image in images):
        names = [image.working_name for image in images if image.camera_key == camera_key]
        pycolmap.import_images(database, database.parent, pycolmap.CameraMode.SINGLE, names)
    # Octave -1 doubles the resolution, which only small images need.
    is_small = np.median([max(image.size) for image in images]) <= 0.7 * WORKING_SIDE
    sift = {"max_num_features": MAX_FEATURE_COUNT, "first_octave": -1 if is_small else 0}
    for start in range(0, len(images), IMAGE_BATCH_SIZE):
        listener.task("Extracting features", start, len(images))
        pycolmap.extract_features(
            database,
            database.parent,
            [image.working_name for image in images[start : start + IMAGE_BATCH_SIZE]],
            extraction_options={"sift": sift, "num_threads": _get_thread_count()},
            device=pycolmap.Device.cpu,
        )


def _match_features(database: Path, names: Sequence[str], seed: int, listener: Listener) -> None:
    pycolmap = import_pycolmap()
    with pycolmap.Database.open(database) as connection:
        descriptors = [
            select_largest_features(
                connection.read_keypoints(image_id), connection.read_descriptors(image_id).data
            )
            for image_id in (connection.read_image_with_name(name).image_id for name in names)
        ]
    lines = [f"{names[a]} {names[b]}\n" for a, b in select_pairs(descriptors, listener)]
    pair_file = database.with_name("pairs.txt")
    for start in range(0, len(lines), PAIR_BATCH_SIZE):
        listener.task("Matching features", start, len(lines))
        pair_file.write_text("".join(lines[start : start + PAIR_BATCH_SIZE]))
        pycolmap.match_image_pairs(
            database,
            matching_options={"num_threads": _get_thread_count()},
            pairing_options={"match_list_path": pair_file},
            verification_options={"ransac": {"random_seed": seed}},
            device=pycolmap.Device.cpu,
        )


def _map_images(database: Path, image_count: int, seed: int, listener: Listener) -> list[Any]:
    """Runs incremental mapping, with fixed intrinsics until `MIN_CALIBRATION_VIEW_COUNT` views.

    A focal length that is fitted to two or three nearby views can diverge, after which no other
    view registers.
    """
    pycolmap = import_pycolmap()
    options = pycolmap.IncrementalPipelineOptions(
        MAPPING_OPTIONS | {"random_seed": seed, "image_path": database.parent}
    )
    manager = pycolmap.ReconstructionManager()

    def update_options(view_count: int) -> None:
        # The pipeline shares `options`, and reads them before each bundle adjustment.
        is_constrained = view_count >= MIN_CALIBRATION_VIEW_COUNT
        options.ba_refine_focal_length = options.ba_refine_extra_params = is_constrained
        listener.task("Estimating poses", view_count, image_count)

    update_options(0)
    with pycolmap.Database.open(database) as connection:
        pipeline = pycolmap.IncrementalPipeline(options, connection, manager)
        events = pycolmap.IncrementalPipelineCallback
        pipeline.add_callback(
            events.NEXT_IMAGE_REG_CALLBACK,
            lambda: update_options(manager.get(manager.size() - 1).num_reg_images()),
        )
        pipeline.add_callback(events.LAST_IMAGE_REG_CALLBACK, lambda: update_options(0))
        pipeline.run()
    return [manager.get(index) for index in range(manager.size())]


def _restore_names_and_sizes(model: Any, images: dict[str, UnposedImage]) -> None:
    sizes = {}
    for entry in model.images.values():
        entry.name, size, *_ = images[entry.name]
        sizes[entry.camera_id] = size[::-1]
        scale = np.divide(size[::-1], (entry.camera.width, entry.camera.height))
        for point in entry.points2D:
            point.xy = point.xy * scale
    for camera_id, (width, height) in sizes.items():
        model.cameras[camera_id].rescale(width, height)
    model.update_point_3d_errors()
