"""Reads camera files and point clouds within size limits, and reports parse errors briefly."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyjson5

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.capture import MAX_VIEWS
from nerfool_jax.scenes.image_io import Size, format_size
from nerfool_jax.scenes.intrinsics import Lens

MAX_TEXT_BYTES = 2**26
MAX_OBJECTS = 10 * MAX_VIEWS
MAX_SEPARATORS = 200 * MAX_VIEWS  # Commas, opening brackets, slashes and newlines.
MAX_JSON5_DEPTH = 100
MAX_CENTER_OFFSET = 0.1  # Of the principal point from the image center, as a fraction of a side.
MAX_SKEW_PIXELS = 0.5


def read_text(file: Path) -> str:
    """Returns the contents of the UTF-8 `file`, without a byte-order mark."""
    return _read_limited_bytes(file).decode("utf-8-sig")


def read_json(file: Path) -> Any:
    """Parses `file` as JSON or JSON5, in UTF-8, UTF-16 or UTF-32. instant-ngp allows comments.

    Raises:
        UserError: If the file exceeds the size or entry limit.
        ValueError: If it cannot be parsed.
    """
    data = _read_limited_bytes(file)
    text = data.decode(json.detect_encoding(data))
    # Strict JSON first: pyjson5 rejects the lone surrogates that stand for non-UTF-8 file names.
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return pyjson5.decode(text, maxdepth=MAX_JSON5_DEPTH)
    except pyjson5.Json5DecoderException as error:
        # Use `message`, because `str(error)` includes the whole partially parsed document.
        raise ValueError(f"invalid JSON: {error.message}") from error


def read_ply_points(file: Path) -> np.ndarray:
    """Returns the (n, 3) vertices of the PLY `file`."""
    from trimesh.exchange.ply import load_ply  # Slow to import.

    with wrap_parse_errors(file), file.open("rb") as stream:
        return np.array(load_ply(stream, skip_materials=True).get("vertices", [])).reshape(-1, 3)


def convert_intrinsic_matrix(file: Path, matrix: np.ndarray, size: Size) -> Lens:
    """Returns the lens of the intrinsic `matrix` from `file`, for an image of `size`.

    Raises:
        UserError: If `matrix` has skew, or appears to be for another resolution. Such a matrix
            is off-center along both axes, unlike that of a shifted lens.
    """
    (fx, skew, cx), (_, fy, cy) = matrix[:2, :3].tolist()
    if np.abs(np.divide((cy, cx), size) - 0.5).min() > MAX_CENTER_OFFSET:
        raise UserError(
            f"{file}: the principal point ({cx:g}, {cy:g}) is far from the center of the "
            f"{format_size(size)} images, so they may have been resized. "
            "Use the original images, or scale the intrinsics to match."
        )
    if abs(skew) * size[0] / 2 > MAX_SKEW_PIXELS * abs(fy):
        raise UserError(
            f"{file} has a skew of {skew:g}, but only rectangular pixels are supported. "
            "Estimate the cameras again without skew."
        )
    return Lens(size, (fx, fy), (cx, cy))


@contextlib.contextmanager
def wrap_parse_errors(file: Path) -> Iterator[None]:
    """Converts any exception raised in the block to a short `UserError` that names `file`."""
    try:
        with np.errstate(all="ignore"):  # `check_cameras` rejects values that overflowed.
            yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{file} lacks the key {error!s:.80}. Export it again.") from error
    except OSError as error:
        raise UserError(f"{file} could not be read ({error!s:.160}).") from error
    except Exception as error:  # Third-party parsers raise arbitrary types on corrupt input.
        cause = str(error).partition("\n")[0][:120]
        raise UserError(
            f"{file} is damaged or in another format ({cause}). Export it again."
        ) from error


def _read_limited_bytes(file: Path) -> bytes:
    if file.stat().st_size > MAX_TEXT_BYTES:
        raise UserError(f"{file} is over {MAX_TEXT_BYTES >> 20} MiB, too large for a camera file.")
    data = file.read_bytes()
    # Count entries before parsing: 2 bytes of text can become a 100-byte Python object.
    if data.count(b"{") > MAX_OBJECTS or sum(map(data.count, b",[/\n")) > MAX_SEPARATORS:
        raise UserError(f"{file} has more entries than a scene of {MAX_VIEWS:,} views, the limit.")
    return data
