"""Object-centric datasets, with the object at the origin: DeepVoxels and Google Scanned Objects.

For each image in `rgb/`, `pose/` has a text file with a camera-to-world matrix in OpenCV axes.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nerfool_jax.scenes.camera_files import convert_intrinsic_matrix, read_text, wrap_parse_errors
from nerfool_jax.scenes.capture import (
    Capture,
    Poses,
    check_each_view,
    check_view_count,
    compute_angular_anchors,
    invert_poses,
    normalize_poses,
)
from nerfool_jax.scenes.image_io import read_image_size
from nerfool_jax.scenes.image_matching import ImageMatches, match_images_by_name
from nerfool_jax.scenes.intrinsics import Lens
from nerfool_jax.scenes.reader import Format, holding

DEEPVOXELS_TEST_STRIDE = 10
SCANNED_RADIUS = 1.1 * np.sqrt(0.5)


def read_deepvoxels(directory: Path, _: Path) -> Capture:
    """Reads `test/NAME` and `train/NAME` as one scene, test views first. `directory` is either."""
    name, parent = directory.resolve().name, directory.resolve().parent
    split_directories = [parent.parent / split / name for split in ("test", "train")]
    if parent.name not in ("test", "train") or not all(
        split.is_dir() for split in split_directories
    ):
        split_directories = [directory]
    split_matches, poses = zip(*map(read_posed_views, split_directories), strict=True)
    files = [file for matches in split_matches for file in matches.image_sets[0]]
    check_view_count(directory, len(files))
    height, width = size = read_image_size(files[0])
    with wrap_parse_errors(file := split_directories[0] / "intrinsics.txt"):
        rows = [[float(x) for x in line.split()] for line in read_text(file).splitlines()[:6]]
        (focal, x, y), (full_height, full_width) = rows[0][:3], rows[4]
        focal *= height / full_height
        lens = Lens(size, (focal, focal), (x * width / full_width, y * height / full_height))
    all_poses, test_count = np.concatenate(poses), len(poses[0])
    if rows[5:] and any(rows[5]):  # DeepVoxels' optional world-to-camera flag.
        all_poses = invert_poses(all_poses)
    notes = [note for matches in split_matches for note in matches.notes]
    if any(rows[1]):
        notes.append(f"{file.name}: the grid center is ignored; depths are centered on the origin.")
    radius = 1.0 if "cube" in name else 0.8
    origin_depths = _compute_origin_depths(directory, all_poses, files, radius)
    depths = origin_depths[:, None] + [-radius, radius]
    capture = Capture(
        [files], all_poses, [lens] * len(files), depths, depths,
        test_views=range(0, test_count, DEEPVOXELS_TEST_STRIDE),
        source_views=range(test_count, len(files)),
        anchors=compute_angular_anchors(all_poses),
        notes=notes,
    )  # fmt: skip
    if len(split_directories) == 1:
        return capture
    camera_files = [file for split in split_directories for file in sorted(split.rglob("*.txt"))]
    return replace(capture, root=parent.parent, camera_files=camera_files)


def read_scanned(directory: Path, intrinsics: Path) -> Capture:
    """Reads the Google Scanned Objects scene in `directory`.

    `intrinsics` is the subdirectory with a 4x4 intrinsic matrix for each image.
    """
    matches, poses = read_posed_views(directory)
    files = matches.image_sets[0]
    size = read_image_size(files[0])
    matrix_files = (intrinsics / f"{file.stem}.txt" for file in files)
    lenses = [convert_intrinsic_matrix(file, _read_matrix(file), size) for file in matrix_files]
    origin_depths = _compute_origin_depths(directory, poses, files, 0)
    near = np.maximum(origin_depths - SCANNED_RADIUS, origin_depths / 10)
    depths = np.stack([near, origin_depths + SCANNED_RADIUS], axis=1)
    anchors = compute_angular_anchors(poses)
    return Capture([files], poses, lenses, depths, depths, anchors=anchors, notes=matches.notes)


def read_posed_views(directory: Path, image_directory: str = "rgb") -> tuple[ImageMatches, Poses]:
    """Matches the files of `directory`'s `pose/` to those of its `image_directory`."""
    pose_files = sorted((directory / "pose").glob("[!.]*.txt"))
    matches = match_images_by_name(
        directory, [f"{image_directory}/{file.stem}" for file in pose_files], directory / "pose"
    )
    pose_files = [pose_files[i] for i in matches.indices]
    return matches, normalize_poses(
        map(_read_matrix, pose_files), directory / "pose", [file.name for file in pose_files]
    )


def _read_matrix(file: Path) -> np.ndarray:
    with wrap_parse_errors(file):
        return np.array(read_text(file).split(), float).reshape(4, 4)


def _compute_origin_depths(
    directory: Path, poses: Poses, files: list[Path], min_depth: float
) -> np.ndarray:
    depths = invert_poses(poses)[:, 2, 3]
    check_each_view(
        depths > min_depth, directory, [f.name for f in files], "the origin too near or behind it"
    )
    return depths


FORMATS = {
    "deepvoxels": Format(holding("intrinsics.txt", "pose", "rgb"), read_deepvoxels),
    "scanned": Format(holding("intrinsics", "pose", "rgb"), read_scanned),
}
