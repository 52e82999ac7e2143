"""The layout of IDR (Yariv et al., 2020) and NeuS, in which DTU and BlendedMVS are distributed.

For the image at index I in sorted order, the archive's `world_mat_I` projects world points to
pixels, and `scale_mat_I` maps the unit sphere to a sphere that contains the object.
"""

import re
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import scipy.linalg

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.camera_files import convert_intrinsic_matrix
from nerfool_jax.scenes.capture import (
    Capture,
    check_each_view,
    check_view_count,
    compute_angular_anchors,
    invert_poses,
)
from nerfool_jax.scenes.depth_bounds import clip_volume_depths, make_user_capture
from nerfool_jax.scenes.image_io import list_images, read_image_size
from nerfool_jax.scenes.image_matching import ImageMatches, find_image_directory
from nerfool_jax.scenes.reader import Format

CAMERA_FILES = ("cameras.npz", "cameras_sphere.npz")
IMAGE_DIRECTORIES = ("image", "images")
MAX_MATRIX_BYTES = 4096  # Checked before decompression.


def find_camera_file(directory: Path) -> Path | None:
    """Returns the camera archive if there is an image directory, which a packed scene lacks."""
    file = next(filter(Path.is_file, (directory / name for name in CAMERA_FILES)), None)
    return file if file and find_image_directory(directory, IMAGE_DIRECTORIES).is_dir() else None


def read_idr(directory: Path, file: Path) -> Capture:
    """Reads the scene in `directory`, whose camera archive is `file`."""
    projections, scale_matrices = (
        _read_matrices(file, "world_mat"),
        _read_matrices(file, "scale_mat"),
    )
    check_view_count(file, len(projections))
    image_directory = find_image_directory(directory, IMAGE_DIRECTORIES)
    files = list_images(image_directory)
    if len(files) != len(projections):
        raise UserError(
            f"{file} has {len(projections)} cameras, but {image_directory} has {len(files)} "
            "images.\nCameras match images in sorted order, so keep exactly those with a camera."
        )
    names = [image.name for image in files]
    projections = projections[:, :3] @ scale_matrices if len(scale_matrices) else projections[:, :3]
    determinants = np.linalg.det(projections[..., :3])
    is_valid = np.isfinite(projections).all(axis=(1, 2)) & (determinants != 0)
    check_each_view(is_valid, file, names, "a singular or non-finite projection matrix")
    # A projection is defined up to a factor, whose sign decides whether R is a rotation.
    intrinsics, extrinsics = zip(
        *map(_decompose_projection, projections * np.sign(determinants)[:, None, None]), strict=True
    )
    poses = invert_poses(np.array(extrinsics))
    lenses = [
        convert_intrinsic_matrix(file, matrix, read_image_size(image))
        for matrix, image in zip(intrinsics, files, strict=True)
    ]
    if not len(scale_matrices):
        matches = ImageMatches(list(range(len(files))), [files], [], [])
        return make_user_capture(file, matches, poses, lenses, np.zeros((0, 3)))
    depths = clip_volume_depths(file, names, np.array(extrinsics)[:, 2, 3], np.ones(len(files)))
    capture = Capture(
        [files], poses, lenses, depths, depths, anchors=compute_angular_anchors(poses)
    )
    radius = np.linalg.norm(scale_matrices[0, :3, 0])
    return replace(capture, unit=float(1 / radius), uses_reference_convention=False)


def _read_matrices(file: Path, prefix: str) -> np.ndarray:
    """Returns the stacked arrays `PREFIX_0`, `PREFIX_1` ... of `file`. Never unpickles."""
    with zipfile.ZipFile(file) as archive:
        count = sum(bool(re.fullmatch(rf"{prefix}_\d+\.npy", name)) for name in archive.namelist())
        if count:
            check_view_count(file, count)
        matrices = []
        for name in (f"{prefix}_{index}.npy" for index in range(count)):
            if archive.getinfo(name).file_size > MAX_MATRIX_BYTES:
                raise ValueError(f"{name} is too large for a 4x4 matrix")
            with archive.open(name) as stream:
                matrices.append(np.lib.format.read_array(stream, allow_pickle=False))
    return np.array(matrices, float)


def _decompose_projection(projection: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Factors `projection` into K [R | t]. The returned K has pixel centers at half-integers."""
    intrinsics, _ = scipy.linalg.rq(projection[:, :3])
    intrinsics *= np.sign(np.diag(intrinsics))
    extrinsics = np.linalg.solve(intrinsics, projection)
    intrinsics[:2] += 0.5 * intrinsics[2]  # IDR casts rays through integer pixel coordinates.
    return intrinsics / intrinsics[2, 2], extrinsics


FORMATS = {"idr": Format(find_camera_file, read_idr)}
