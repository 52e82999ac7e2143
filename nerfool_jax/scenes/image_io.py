"""Lists image files, and decodes and resamples them to 8-bit RGB."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cachetools
import numpy as np
from PIL import ExifTags, Image, ImageOps
from scipy import ndimage

from nerfool_jax.errors import UserError

IMAGE_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")  # Pillow's names.
IMAGE_FORMAT_NAMES = "PNG, JPEG, TIFF, BMP or WebP"
PRIMARY_SUFFIXES = {".png", ".jpg", ".jpeg"}
IMAGE_SUFFIXES = PRIMARY_SUFFIXES | {".tif", ".tiff", ".bmp", ".webp"}
CACHE_BYTES = 2**29
MAX_PIXELS = 80_000_000  # Per image file.
MIN_SIDE, MAX_SIDE = 32, 8192  # Limits on the working resolution, in pixels.
THUMBNAIL_SIDE = 64
THUMBNAIL_TOLERANCE = 2  # Mean absolute 8-bit error; above that of resampling or JPEG.
# On fern, the edge fraction is near 1 for a perturbed image and 1/6 for the adjacent view.
MIN_EDGE_FRACTION = 0.7
# {EXIF orientation: the transposition from upright to stored pixels}
STORED_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}

Size = tuple[int, int]  # (height, width)


def list_images(directory: Path) -> list[Path]:
    """Returns the images in `directory` by name, without hidden files such as macOS's `._*`."""
    files = (file for file in directory.iterdir() if not file.name.startswith("."))
    return sorted(
        (f for f in files if f.suffix.lower() in IMAGE_SUFFIXES), key=lambda file: file.name
    )


def prefer_primary_images(files: list[Path]) -> list[Path]:
    """Returns the PNG and JPEG `files` if there are any. TIFFs beside them are often depth maps."""
    return [file for file in files if file.suffix.lower() in PRIMARY_SUFFIXES] or files


def read_image_size(file: Path) -> Size:
    """Returns the stored (height, width) of `file` from its header, ignoring EXIF orientation."""
    with open_image(file) as image:
        return image.height, image.width


def format_size(size: Size) -> str:
    """Formats `size`, which is (height, width), as "WIDTHxHEIGHT"."""
    return f"{size[1]}x{size[0]}"


class LazyImages(Sequence[np.ndarray]):
    """A sequence of `count` images, computed by `load(index)`. Instances share one LRU cache."""

    def __init__(self, count: int, load: Callable[[int], np.ndarray]) -> None:
        self._count, self._load = count, load

    def __len__(self) -> int:
        return self._count

    @cachetools.cached(
        cachetools.LRUCache(CACHE_BYTES, getsizeof=lambda image: image.nbytes),
        condition=threading.Condition(),
    )
    def __getitem__(self, index: Any) -> Any:
        return self._load(range(self._count)[index])


def read_image(file: Path, size: Size, box: np.ndarray, white_background: bool) -> np.ndarray:
    """Returns a crop of an image as (height, width, 3) uint8, resampled with a Lanczos filter.

    EXIF orientation is not applied, because poses are estimated from the stored pixels.

    Args:
        file: Image file.
        size: Output (height, width).
        box: Crop ((top, left), (bottom, right)) in stored pixels. May be fractional.
        white_background: Whether to composite alpha over white. Otherwise alpha is ignored.
    """
    (top, left), (bottom, right) = box.tolist()
    with open_image(file) as image:
        rgb = convert_to_rgb(image, white_background)
    return np.asarray(rgb.resize(size[::-1], Image.Resampling.LANCZOS, (left, top, right, bottom)))


def read_rgba_image(file: Path, size: Size | None = None) -> np.ndarray:
    """Returns an unposed image as (height, width, 4) uint8, stretched to `size` if given.

    EXIF orientation is applied unless only the stored pixels have the orientation (landscape or
    portrait) of `size`. Such a file is assumed to derive from a scene image, which is not rotated.
    """
    with open_image(file) as stored:
        image = ImageOps.exif_transpose(stored)
        if (
            size
            and (stored.width > stored.height) == (size[1] > size[0])
            and image.size != stored.size
        ):
            image = stored
        rgba = convert_to_rgb(image, white_background=False).convert("RGBA")
        if image.has_transparency_data:
            rgba.putalpha(image.convert("RGBA").getchannel("A"))
    return np.asarray(rgba.resize(size[::-1], Image.Resampling.LANCZOS) if size else rgba)


def thumbnails_match(copy: Path, original: Path) -> bool:
    """Returns whether `copy` is a downscaled, possibly edited version of `original`."""
    side = min(THUMBNAIL_SIDE, min(read_image_size(copy)) // 2 + 1)

    def read_thumbnail(file: Path) -> np.ndarray:
        with open_image(file) as image:
            # Decodes a JPEG at reduced resolution, which is faster.
            _, box = image.draft("RGB", (4 * side, 4 * side)) or (None, None)
            resized = convert_to_rgb(image, False).resize(
                (side, side), Image.Resampling.BICUBIC, box
            )
        return np.asarray(resized, float)

    thumbnails = read_thumbnail(copy), read_thumbnail(original)
    edges, original_edges = (ndimage.laplace(image.mean(axis=-1)) for image in thumbnails)
    # Tests the regression slope, which unlike a correlation is unbiased under additive noise.
    preserves_edges = (edges * original_edges).sum() > MIN_EDGE_FRACTION * (original_edges**2).sum()
    return bool(preserves_edges or np.abs(np.subtract(*thumbnails)).mean() < THUMBNAIL_TOLERANCE)


def convert_to_rgb(image: Image.Image, white_background: bool) -> Image.Image:
    """Returns `image` as 8-bit RGB. Alpha is composited over white if `white_background`."""
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grayscale instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if white_background:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


@contextlib.contextmanager
def open_image(file: Path) -> Iterator[Image.Image]:
    """Opens `file` lazily. A decoding error in the block becomes a `UserError` that names it."""
    try:
        with Image.open(file, formats=IMAGE_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            if image.mode in ("F", "I"):  # These have no defined white level.
                raise ValueError("its samples are not unsigned integers of 8 or 16 bits")
            yield _restore_stored_orientation(image) if image.format == "TIFF" else image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(
            f"{file} cannot be read as {IMAGE_FORMAT_NAMES} ({error}). Replace it."
        ) from error


def _restore_stored_orientation(image: Image.Image) -> Image.Image:
    """Undoes the EXIF rotation that Pillow applies to TIFF files, and to no other format."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if orientation not in STORED_TRANSPOSITIONS:
        return image
    stored = image.transpose(STORED_TRANSPOSITIONS[orientation])
    stored.format, stored.getexif()[ExifTags.Base.Orientation] = image.format, orientation
    return stored
