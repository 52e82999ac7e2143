"""8-bit quantization of images."""

from typing import Any

import numpy as np


def to_uint8(image: Any) -> np.ndarray:
    """Quantizes colors in [0, 1] to uint8. Clips first, because renders can exceed that range."""
    return np.round(np.clip(np.asarray(image), 0, 1) * np.float32(255)).astype(np.uint8)
