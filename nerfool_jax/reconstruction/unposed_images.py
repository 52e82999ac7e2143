"""Images that await pose estimation, and the downscaled copies in which COLMAP finds features."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from PIL.ExifTags import IFD, Base

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.image_io import Size, convert_to_rgb, open_image

WORKING_SIDE = 1600  # Bounds the time and memory of SIFT, whatever the input's resolution.
JPEG_OPTIONS: dict[str, Any] = {"format": "JPEG", "quality": 95, "subsampling": 0}
CAMERA_TAGS = (Base.Make, Base.Model)
LENS_TAGS = (Base.FocalLength, Base.FocalLengthIn35mmFilm)


class UnposedImage(NamedTuple):
    """An image of the future scene.

    Attributes:
        name: POSIX path relative to the scene's `images/`.
        size: Stored (height, width), ignoring EXIF orientation as the scene readers do.
        working_name: File name of the downscaled copy. Unlike `name`, it is safe in a pair list.
        camera_key: Equal for images that share intrinsics.
        is_rotated: Whether its EXIF orientation rotates or mirrors the stored pixels.
    """

    name: str
    size: Size
    working_name: str
    camera_key: Hashable
    is_rotated: bool


def write_working_copy(image_directory: Path, name: str, working_file: Path) -> UnposedImage | None:
    """Writes a downscaled copy of `image_directory / name`, with only the EXIF of its intrinsics.

    Returns None if the image cannot be decoded.
    """
    try:
        with open_image(image_directory / name) as image:
            working_image, exif = convert_to_rgb(image, white_background=False), image.getexif()
            camera = {tag: str(exif[tag]) for tag in CAMERA_TAGS if tag in exif}
            # The focal plane resolution is dropped, since it is wrong for resized pixels.
            lens = {tag: value for tag in LENS_TAGS if (value := exif.get_ifd(IFD.Exif).get(tag))}
    except UserError:
        return None
    size, working_exif = (working_image.height, working_image.width), Image.Exif()
    working_exif.update(camera | {IFD.Exif: lens})
    working_image.thumbnail((WORKING_SIDE, WORKING_SIDE), Image.Resampling.LANCZOS)
    working_image.save(working_file, exif=working_exif, **JPEG_OPTIONS)
    camera_key = Path(name).parent, size, repr(camera), repr(lens)
    is_rotated = exif.get(Base.Orientation) in range(2, 9)
    return UnposedImage(name, size, working_file.name, camera_key, is_rotated)
