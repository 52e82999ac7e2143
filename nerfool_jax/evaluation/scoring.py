"""Scores a render against its ground truth image."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from nerfool_jax.errors import UserError
from nerfool_jax.metrics import lpips
from nerfool_jax.metrics.image import compute_psnr_margin, crop_margins, psnr, ssim
from nerfool_jax.scenes.scene import Scene


class Scorer:
    """Downloads and validates what the metrics need on construction, before any long work.

    Args:
        scene: Holds the ground truth images.
        metrics: Names from the config's `metrics`.
        stride: The renders hold every `stride`-th pixel.
        crop: The fraction of each side that is not scored.
    """

    def __init__(self, scene: Scene, metrics: Sequence[str], stride: int, crop: float) -> None:
        self._scene, self._stride, self._crop = scene, stride, crop
        functions: dict[str, Callable[..., Any]] = {"psnr": psnr, "ssim": ssim}
        if "lpips" in metrics:
            scored_size = self._select_pixels(np.empty(scene.cameras.size), stride).shape
            if min(scored_size) < lpips.MIN_SIDE:
                raise UserError(
                    f"stride={stride} and crop={crop} leave less than LPIPS's {lpips.MIN_SIDE} "
                    "pixels per side. Lower them."
                )
            functions["lpips"] = partial(lpips.lpips, weights=lpips.load_published_weights())
        self._functions = {name: functions[name] for name in metrics}

    def __call__(self, view_index: int, rgb: Any) -> dict[str, float]:
        """Returns each metric for the (height, width, 3) render of that view."""
        ground_truth = self._select_pixels(self._scene.image(view_index), self._stride)
        render = self._select_pixels(rgb, 1)
        return {name: float(score(render, ground_truth)) for name, score in self._functions.items()}

    def compute_psnr_margins(self, view_index: int, images: Mapping[str, Any]) -> dict[str, float]:
        """Returns each render's PSNR sampling error in dB, or nothing if all pixels are scored."""
        if self._stride == 1 or "psnr" not in self._functions:
            return {}
        ground_truth = self._select_pixels(self._scene.image(view_index), self._stride)
        return {
            kind: compute_psnr_margin(self._select_pixels(rgb, 1), ground_truth, self._stride**-2)
            for kind, rgb in images.items()
        }

    def _select_pixels(self, image: Any, stride: int) -> np.ndarray:
        return crop_margins(np.asarray(image)[::stride, ::stride], self._crop)
