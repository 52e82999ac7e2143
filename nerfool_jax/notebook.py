"""Short text and image representations of records, for a REPL or a notebook."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nerfool_jax.quantization import to_uint8

MAX_FIELD_LENGTH = 200


def summarize_fields(record: Any) -> str:
    """Returns a dataclass's repr with shapes in place of array values."""
    names = (field.name for field in dataclasses.fields(record))
    fields = (f"{name}={_summarize_value(getattr(record, name))}" for name in names)
    return f"{type(record).__name__}({', '.join(fields)})"


def encode_png(rows: Sequence[Any]) -> bytes | None:
    """Returns `rows` of (height, width, 3) images in [0, 1], or None if they have another shape."""
    import imageio.v3 as iio

    if any(np.ndim(image) != 3 for row in rows for image in row):
        return None
    grid = np.vstack([np.hstack([to_uint8(image) for image in row]) for row in rows])
    return iio.imwrite("<bytes>", grid, extension=".png")


def _summarize_value(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    if type(value).__repr__ is summarize_fields:
        return f"{type(value).__name__}(...)"
    if arrays := [leaf for leaf in jax.tree.leaves(value) if hasattr(leaf, "shape")]:
        return f"<{len(arrays):,} arrays, {sum(array.size for array in arrays):,} values>"
    text = repr(value)
    return text if len(text) <= MAX_FIELD_LENGTH else f"{text[:MAX_FIELD_LENGTH]}..."
