"""Forward-facing captures in the format of LLFF (Mildenhall et al., 2019).

Each row of `poses_bounds.npy` is a 3x5 matrix, then a near and a far depth. The matrix's columns
are the camera's down, right and backward axes, its position, and (height, width, focal length).
The file stores no image names, so rows are matched to images in sorted order.

NeX (Wizadwongsa et al., 2021) omits the last column, and stores (height, width, fx, fy, cx, cy) in
`hwf_cxcy.npy`.
"""

from pathlib import Path

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.capture import (
    Capture,
    check_each_view,
    check_view_count,
    normalize_poses,
    tile_depth_range,
)
from nerfool_jax.scenes.image_io import list_images, prefer_primary_images
from nerfool_jax.scenes.image_matching import list_image_directories
from nerfool_jax.scenes.intrinsics import Lens
from nerfool_jax.scenes.reader import Format, holding

POSES_FILE, INTRINSICS_FILE = "poses_bounds.npy", "hwf_cxcy.npy"


def read_llff(directory: Path, file: Path) -> Capture:
    """Reads the scene in `directory`, whose `poses_bounds.npy` is `file`."""
    rows = _read_rows(file)
    views, matrices, bounds = range(len(rows)), rows[:, :-2].reshape(len(rows), 3, -1), rows[:, -2:]
    check_each_view(np.isfinite(rows).all(axis=1), file, views, "non-finite values in its row")
    near, far = bounds.T
    check_each_view((near > 0) & (near < far), file, views, "bounds other than 0 < near < far")
    intrinsics = _read_intrinsics(directory / INTRINSICS_FILE, matrices)
    check_each_view(
        (intrinsics[:, :4] > 0).all(axis=1), file, views, "a non-positive size or focal length"
    )
    down, right, backward, position = np.moveaxis(matrices[..., :4], -1, 0)
    poses = normalize_poses(np.stack([right, down, -backward, position], axis=-1), file, views)
    lenses = [Lens((h, w), (fx, fy), (cx, cy)) for h, w, fx, fy, cx, cy in intrinsics.tolist()]
    depth_range = tile_depth_range(poses, 0.9 * near.min(), 1.6 * far.max())
    return Capture(
        _list_image_sets(directory, len(rows)), poses, lenses, bounds, depth_range
    ).normalize_frame()


def _open_array(file: Path) -> np.ndarray:
    try:  # A memory map allocates nothing for a corrupt header, and never unpickles.
        return np.lib.format.open_memmap(file, mode="r")
    except Exception as error:  # NumPy's header parser raises several unrelated types.
        raise UserError(f"{file} is truncated or not a NumPy array of numbers.") from error


def _read_intrinsics(file: Path, matrices: np.ndarray) -> np.ndarray:
    """Returns each view's (height, width, fx, fy, cx, cy): from `file` if it exists, as in NeX."""
    if file.exists():
        values = _open_array(file)
        if values.size != 6 or values.dtype.kind not in "fiu":
            raise UserError(
                f"{file} contains {values.dtype} {values.shape}, not (h, w, fx, fy, cx, cy)."
            )
        return np.tile(np.array(values, float).ravel(), (len(matrices), 1))
    if matrices.shape[-1] == 4:
        raise UserError(
            f"{file} is missing. {POSES_FILE} has NeX's 14 columns, which lack the intrinsics."
        )
    height, width, focal = matrices[..., 4].T
    return np.stack([height, width, focal, focal, width / 2, height / 2], axis=1)


def _read_rows(file: Path) -> np.ndarray:
    rows = _open_array(file)
    if rows.ndim != 2 or rows.shape[1] not in (14, 17) or rows.dtype.kind != "f":
        raise UserError(f"{file} contains {rows.dtype} {rows.shape}, not 17 floats for each image.")
    check_view_count(file, len(rows))
    return np.array(rows, float)


def _list_image_sets(directory: Path, view_count: int) -> list[list[Path]]:
    images_by_directory = {}
    for child in list_image_directories(directory):
        files = list_images(child)
        primary_files = prefer_primary_images(files)
        images_by_directory[child.name.lower()] = (
            primary_files if len(primary_files) == view_count else files
        )
    complete_sets = [files for files in images_by_directory.values() if len(files) == view_count]
    # If `images/` has a different count, the downscaled copies cannot be matched to poses.
    if complete_sets and len(images_by_directory.get("images") or complete_sets[0]) == view_count:
        return complete_sets
    counts = ", ".join(
        f"{name}/ has {len(files)} images" for name, files in images_by_directory.items()
    )
    raise UserError(
        f"{directory}: {POSES_FILE} has {view_count} poses, "
        f"but {counts or 'there is no images/'}.\n"
        "Poses match images in sorted order, so keep exactly the images that have a pose. "
        "If the directory has a COLMAP model, scene.format=colmap matches by name."
    )


FORMATS = {"llff": Format(holding(POSES_FILE), read_llff)}
