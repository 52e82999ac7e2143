"""Camera intrinsics as stored in camera files, and lens undistortion."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from nerfool_jax.errors import UserError
from nerfool_jax.scenes.image_io import Size

ZOOM_FACTORS = 1.005 ** np.arange(140)  # From 1 to 2.
_EDGE_SAMPLES = np.linspace(0, 1, 9)
BORDER_POINTS = np.array([(x, y) for x in _EDGE_SAMPLES for y in _EDGE_SAMPLES if {x, y} & {0, 1}])

NormalizedCoordinates = Float[np.ndarray, "*n 2"]  # (x / z, y / z) of a ray
RGBImage = UInt8[np.ndarray, "height width 3"]


@dataclass(frozen=True)
class Lens:
    """Intrinsics of one camera.

    Attributes:
        size: Image (height, width) in pixels.
        focal: Focal lengths (fx, fy) in pixels.
        center: Principal point (cx, cy) in pixels from the top-left image corner, as in COLMAP.
        distort: Maps undistorted to distorted normalized coordinates. None for a pinhole camera.
    """

    size: Size
    focal: tuple[float, float]
    center: tuple[float, float]
    distort: Callable[[NormalizedCoordinates], NormalizedCoordinates] | None = None

    def crop_and_scale(self, scale: Any, size: Size, corner: Any = 0) -> Lens:
        """Returns the intrinsics after cropping and then resizing the image.

        Args:
            scale: Resize factors (x, y).
            size: Resulting (height, width).
            corner: Top-left (x, y) of the crop, in pixels before resizing.
        """
        focal, center = np.multiply(self.focal, scale), np.subtract(self.center, corner) * scale
        return replace(self, size=size, focal=tuple(focal), center=tuple(center))

    def to_pinhole(self) -> Lens:
        """Returns distortion-free intrinsics, at the least zoom that leaves no empty border."""
        if self.distort is None:
            return self
        extent = np.array(self.size[::-1])
        coordinates = (
            (BORDER_POINTS * extent - self.center) / self.focal / ZOOM_FACTORS[:, None, None]
        )
        distorted_pixels = self.distort(coordinates) * self.focal + self.center
        is_inside = ((distorted_pixels >= 0) & (distorted_pixels <= extent)).all(axis=(1, 2))
        if not is_inside.any():
            raise UserError("its lens distortion is too strong to remove")
        return Lens(
            self.size, tuple(ZOOM_FACTORS[is_inside.argmax()] * np.array(self.focal)), self.center
        )

    def undistort(self, image: RGBImage, pinhole: Lens) -> RGBImage:
        """Resamples `image`, captured with this lens, to the intrinsics `pinhole`."""
        if self.distort is None:
            return image
        from scipy.ndimage import map_coordinates  # Slow to import.

        pixels = np.moveaxis(np.indices(self.size)[::-1], 0, -1) + 0.5
        distorted_pixels = (
            self.distort((pixels - pinhole.center) / pinhole.focal) * self.focal + self.center
        )
        sample_indices = np.moveaxis(distorted_pixels - 0.5, -1, 0)[::-1]
        channels = [
            map_coordinates(image[..., c], sample_indices, float, mode="nearest") for c in range(3)
        ]
        return np.stack(channels, axis=-1).round().clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class Distortion:
    """OpenCV's distortion model, applied to normalized coordinates (x / z, y / z).

    Attributes:
        radial: Coefficients (k1, k2, ...) of a polynomial in the squared radius.
        tangential: Coefficients (p1, p2).
        fisheye: Whether the polynomial is in the squared angle from the optical axis instead.
    """

    radial: tuple[float, ...]
    tangential: tuple[float, float] = (0, 0)
    fisheye: bool = False

    def __call__(self, coordinates: NormalizedCoordinates) -> NormalizedCoordinates:
        if self.fisheye:
            radius = np.linalg.norm(coordinates, axis=-1, keepdims=True).clip(1e-12)
            coordinates = coordinates * np.arctan(radius) / radius
        (x, y), (p1, p2) = np.moveaxis(coordinates, -1, 0), self.tangential
        radius_squared = x * x + y * y
        scale = np.polynomial.polynomial.polyval(radius_squared, (1, *self.radial)) + 2 * (
            p1 * y + p2 * x
        )
        return np.stack([scale * x + p2 * radius_squared, scale * y + p1 * radius_squared], axis=-1)
