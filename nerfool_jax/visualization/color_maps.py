"""Maps depth and perturbations to 8-bit RGB images."""

import numpy as np
from jaxtyping import Float, UInt8

DEPTH_COLOR_MAP = "inferno"
MIN_DEPTH = 1e-6

RGBImage = UInt8[np.ndarray, "height width 3"]


def colorize_depth(
    depth: Float[np.ndarray, "height width"], reference_depth: Float[np.ndarray, "rows columns"]
) -> RGBImage:
    """Maps inverse depth to color, so that near is bright.

    The color range is the 1st to 99th percentile of `reference_depth`, which has the unit of
    `depth`. Depth maps that share `reference_depth` are comparable.
    """
    from matplotlib import colormaps

    near, far = np.percentile(reference_depth, [1, 99]).clip(MIN_DEPTH)
    nearness = np.interp(1 / depth.clip(MIN_DEPTH), [1 / far, 1 / near], [0, 1])
    return colormaps[DEPTH_COLOR_MAP](nearness, bytes=True)[..., :3]


def amplify_perturbation(adversarial: RGBImage, clean: RGBImage) -> RGBImage:
    """Rescales `adversarial - clean`: gray is zero, and black or white the largest magnitude."""
    delta = adversarial.astype(np.float32) - clean
    return np.round(127.5 * (1 + delta / max(np.abs(delta).max(), 1))).astype(np.uint8)
