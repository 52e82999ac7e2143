"""Adds a perturbation to an image file, keeping its format, size, alpha and orientation."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.image_io import Size, convert_to_rgb, open_image

JPEG_FORMATS = ("JPEG", "MPO")  # Pillow names a JPEG with embedded previews MPO.
# Any lower quality, or chroma subsampling, moves single pixels by more than a usual budget.
JPEG_OPTIONS: dict[str, Any] = {"format": "JPEG", "quality": 100, "subsampling": "4:4:4"}
SAVE_OPTIONS = dict.fromkeys(JPEG_FORMATS, JPEG_OPTIONS) | {
    "WEBP": {"format": "WEBP", "lossless": True, "exact": True},
}
MIN_JPEG_EPSILON = 4  # That codec's own rounding reaches 3 to 4 levels.
BLOCK_SIDE = 8
BLOCKS_PER_STRIP = 8000  # A JPEG's side has at most 65,500 pixels.
MAX_CORRECTION_COUNT = 200
# The main EXIF directory's descriptive tags. In a TIFF it also holds the layout of the pixels.
KEPT_TAGS = {
    ExifTags.Base[name]
    for name in ("Orientation", "Make", "Model", "DateTime", "Artist", "Copyright")
}


class PerturbedFile(NamedTuple):
    """An encoded image, and its differences in 8-bit levels, measured after decoding it.

    Attributes:
        data: The file's contents.
        max_change: The largest difference from the original's decoded pixels.
        rms_change: The root mean square of that difference.
        max_codec_error: The largest difference from the original plus the perturbation.
        rms_codec_error: The root mean square of that difference.
    """

    data: bytes
    max_change: float
    rms_change: float
    max_codec_error: float
    rms_codec_error: float


def check_budget(file: Path, epsilon: float) -> None:
    """Raises a `UserError` if `file` is unreadable, or its codec alone would exceed `epsilon`."""
    with open_image(file) as image:
        image.load()
        if image.format in JPEG_FORMATS and epsilon < MIN_JPEG_EPSILON:
            raise UserError(
                f"attack.epsilon is {epsilon:g}, but encoding {file} as a JPEG again changes it by "
                f"up to {MIN_JPEG_EPSILON} levels. Raise it, or convert the images to PNG."
            )


def perturb_file(
    file: Path, get_perturbation: Callable[[Size], np.ndarray], epsilon: float
) -> PerturbedFile:
    """Returns `file` with a perturbation that changes no decoded color by more than `epsilon`.

    Args:
        file: The original, which is only read.
        get_perturbation: Maps the stored (height, width) to (height, width, 3) 8-bit levels.
        epsilon: The budget in 8-bit levels.
    """
    with open_image(file) as image:
        is_jpeg, options = image.format in JPEG_FORMATS, _get_save_options(image)
        original, alpha = _split_alpha(image)
    budget, level = int(epsilon), np.iinfo(original.dtype).max // 255
    perturbation = get_perturbation((original.shape[0], original.shape[1]))
    if original.shape[2] == 1:
        perturbation = perturbation.mean(axis=-1, keepdims=True)
    expected = _add_perturbation(original, perturbation, budget)
    pixels = expected
    if is_jpeg:  # One level is left for the codec's typical error.
        pixels = _add_perturbation(original, perturbation, budget - 1)
        _correct_jpeg_blocks(pixels, original, budget)
    data = _encode_image(pixels if alpha is None else np.dstack([pixels, alpha]), options)
    decoded = _decode_image(data)
    change, codec_error = (_measure_difference(decoded, x, level) for x in (original, expected))
    if change[0] > budget:
        raise UserError(
            f"{file} changes by {change[0]:g} levels when it is encoded again, more than "
            f"attack.epsilon={epsilon:g}. Raise attack.epsilon, or convert the images to PNG."
        )
    return PerturbedFile(data, *change, *codec_error)


def _get_save_options(image: Image.Image) -> dict[str, Any]:
    """Omits the location, and the thumbnail, maker note and XMP, which can hold a clean copy."""
    exif, kept = image.getexif(), Image.Exif()
    kept.update({tag: value for tag, value in exif.items() if tag in KEPT_TAGS})
    if camera_tags := exif.get_ifd(ExifTags.IFD.Exif):  # Pose estimation reads the focal length.
        omitted = ExifTags.IFD.MakerNote, ExifTags.IFD.Interop
        kept[ExifTags.IFD.Exif] = {t: v for t, v in camera_tags.items() if t not in omitted}
    options = SAVE_OPTIONS.get(image.format or "", {"format": image.format})
    if image.mode != "CMYK":  # Its profile does not apply to the RGB result.
        options = options | {"icc_profile": image.info.get("icc_profile")}
    return options | ({"exif": kept} if kept else {})


def _split_alpha(image: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns (height, width, 1 or 3) colors, of 16 bits only if gray, and any alpha channel."""
    if image.mode.startswith("I"):
        return np.asarray(image).astype(np.uint16)[..., None], None
    alpha = np.asarray(image.convert("RGBA"))[..., 3] if image.has_transparency_data else None
    rgb = np.asarray(convert_to_rgb(image, white_background=False))
    return rgb[..., :1] if image.mode in ("1", "L", "LA") else rgb, alpha


def _add_perturbation(pixels: np.ndarray, perturbation: np.ndarray, budget: int) -> np.ndarray:
    maximum = np.iinfo(pixels.dtype).max
    result = perturbation.clip(-budget, budget).round()
    result *= maximum // 255
    result += pixels
    return result.clip(0, maximum, out=result).astype(pixels.dtype)


def _encode_image(pixels: np.ndarray, options: dict[str, Any]) -> bytes:
    stream = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(stream, **options)
    return stream.getvalue()


def _decode_image(data: bytes) -> np.ndarray:
    with open_image(io.BytesIO(data)) as image:  # type: ignore[arg-type]
        return _split_alpha(image)[0]


def _correct_jpeg_blocks(pixels: np.ndarray, original: np.ndarray, budget: int) -> None:
    """Adjusts `pixels` in place until their decoded JPEG is within `budget` of `original`.

    Without chroma subsampling the blocks are coded independently, so each iteration encodes only
    those that still exceed the budget. Like the encoder, it pads the last blocks with their edge.
    """
    height, width, channel_count = pixels.shape
    padding = (0, -height % BLOCK_SIDE), (0, -width % BLOCK_SIDE), (0, 0)

    def view_blocks(image: np.ndarray) -> np.ndarray:
        shape = len(image) // BLOCK_SIDE, BLOCK_SIDE, -1, BLOCK_SIDE, image.shape[2]
        return image.reshape(shape).swapaxes(1, 2)

    padded, reference = (np.pad(x, padding, "edge") for x in (pixels, original))
    is_inside = view_blocks(np.pad(np.ones((height, width, 1), bool), padding))
    blocks, reference = view_blocks(padded), view_blocks(reference)
    is_pending = np.ones(blocks.shape[:2], bool)
    for _ in range(MAX_CORRECTION_COUNT):
        pending = np.argwhere(is_pending)
        for start in range(0, len(pending), BLOCKS_PER_STRIP):
            index = tuple(pending[start : start + BLOCKS_PER_STRIP].T)
            strip = blocks[index]
            data = _encode_image(strip.reshape(-1, BLOCK_SIDE, channel_count), JPEG_OPTIONS)
            decoded = np.asarray(Image.open(io.BytesIO(data)), np.int16).reshape(strip.shape)
            change = decoded - reference[index]
            excess = (change - change.clip(-budget, budget)) * is_inside[index]
            blocks[index] = (strip - excess).clip(0, 255)
            is_pending[index] = excess.any(axis=(1, 2, 3))
        padded[height:], padded[:, width:] = padded[height - 1], padded[:, width - 1 : width]
        padded[height:, width:] = padded[height - 1, width - 1]
        if not is_pending.any():
            break
    pixels[:] = padded[:height, :width]


def _measure_difference(first: np.ndarray, second: np.ndarray, level: int) -> tuple[float, float]:
    """Returns the maximum and the root mean square, in units of `level`."""
    difference = (np.maximum(first, second) - np.minimum(first, second)).ravel()
    square_sum = np.einsum("i,i->", difference, difference, dtype=float)
    return float(difference.max() / level), float(np.sqrt(square_sum / difference.size) / level)
