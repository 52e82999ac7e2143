"""RealEstate10K (Zhou et al., 2018): `frames/CLIP/TIMESTAMP.png` beside `cameras/CLIP.txt`.

The first line is the video URL. Each other line has a timestamp, (fx, fy, cx, cy) as fractions of
the image size, two zeros, and a 3x4 world-to-camera matrix in OpenCV axes.
"""

from pathlib import Path

import numpy as np

from nerfool_jax.scenes.camera_files import read_text
from nerfool_jax.scenes.capture import Capture, invert_poses, normalize_poses, tile_depth_range
from nerfool_jax.scenes.image_io import read_image_size
from nerfool_jax.scenes.image_matching import match_images_by_name
from nerfool_jax.scenes.intrinsics import Lens
from nerfool_jax.scenes.reader import Format

DEPTH_RANGE = (1, 100)


def find_camera_file(directory: Path) -> Path | None:
    """Returns `cameras/CLIP.txt` if it exists for `directory`, which is `frames/CLIP`."""
    directory = directory.absolute()
    file = directory.parent.parent / "cameras" / f"{directory.name}.txt"
    return file if file.is_file() else None


def read_realestate(directory: Path, file: Path) -> Capture:
    """Reads the frames in `directory` that the camera file `file` lists, in timestamp order."""
    rows = [line.split() for line in read_text(file).splitlines()[1:] if line.strip()]
    rows.sort(key=lambda row: int(row[0]))
    matches = match_images_by_name(directory, [row[0] for row in rows], file, sort=False)
    values = np.array([rows[i] for i in matches.indices], float).reshape(len(matches.indices), 19)
    files = matches.image_sets[0]
    poses = invert_poses(normalize_poses(values[:, 7:], file, [image.name for image in files]))
    size, depths = read_image_size(files[0]), tile_depth_range(poses, *DEPTH_RANGE)
    lenses = [Lens(size, row[1:3], row[3:5]).crop_and_scale(size[::-1], size) for row in values]
    notes = matches.notes
    if values[:, 5:7].any():
        notes.append(f"{file.name}: nonzero columns 6 and 7 are ignored; no distortion is removed.")
    return Capture(
        [files],
        poses,
        lenses,
        depths,
        depths,
        notes=notes,
        root=file.parents[1],
        camera_files=[file],
    )


FORMATS = {"realestate": Format(find_camera_file, read_realestate)}
