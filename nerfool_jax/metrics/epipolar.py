"""Tests a pair of camera poses against their images, without a trained model.

A corner of one image reappears in the other on its epipolar line. Any line contains some best
match, so the line competes with parallel control lines. If the poses are wrong, all lines are
equally likely to win, whatever the texture, the background, the baseline or the depth range.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import ndimage

from nerfool_jax import ops
from nerfool_jax.geometry.cameras import Camera

CORNERS_PER_PIXEL, DEPTHS_PER_PIXEL = 0.25, 0.6  # Per pixel of the longer image side.
PATCH_RADIUS, PATCH_SAMPLE_COUNT = 3, 4  # The samples per side are 2 pixels apart.
LINE_OFFSETS = (0, -6, -3, 3, 6)  # In pixels: the epipolar line, then the control lines.
MIN_CORNER_STRENGTH = 1e-4  # Squared gradient of colors in [0, 1]; above that of 8-bit noise.


def detect_corners(
    image: Float[np.ndarray, "height width 3"],
) -> tuple[Float[np.ndarray, "corners 2"], Bool[np.ndarray, " corners"]]:
    """Returns the (x, y) of the strongest Shi-Tomasi corners, and a mask of the usable ones."""
    dy, dx = np.gradient(image, axis=(0, 1))
    xx, xy, yy = (
        ndimage.gaussian_filter(product.sum(axis=-1), PATCH_RADIUS / 2)
        for product in (dx * dx, dx * dy, dy * dy)
    )
    strength = (xx + yy) / 2 - np.hypot((xx - yy) / 2, xy)  # The smaller eigenvalue.
    strength *= strength == ndimage.maximum_filter(strength, 2 * PATCH_RADIUS - 1)
    strength = strength[PATCH_RADIUS:-PATCH_RADIUS, PATCH_RADIUS:-PATCH_RADIUS]
    corner_count = round(CORNERS_PER_PIXEL * max(image.shape))
    y, x = np.unravel_index(np.argsort(-strength, axis=None)[:corner_count], strength.shape)
    corners = np.stack([x, y], axis=-1, dtype=np.float32) + PATCH_RADIUS
    return corners, strength[y, x] > MIN_CORNER_STRENGTH


@jax.jit
def match_corners(
    images: Float[Array, "2 height width 3"], cameras: Camera, corners: Float[Array, "corners 2"]
) -> tuple[Bool[Array, " corners"], Bool[Array, " corners"]]:
    """Searches view 1 for the patches around the `corners` of view 0, within view 0's depth range.

    Returns:
        Whether each corner matches best on its epipolar line, and whether that line is in view.
    """
    side = np.linspace(-PATCH_RADIUS, PATCH_RADIUS, PATCH_SAMPLE_COUNT, dtype=np.float32)
    pixels = corners[:, None] + np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
    rays, (near, far) = cameras[0].rays(pixels), cameras[0].depth_range
    corner_rays = cameras[0].rays(corners)
    max_pixel = np.array(cameras.size[::-1]) - 1

    def sample_patches(view: int, coordinates: Array) -> Array:
        coordinates = coordinates.clip(0, max_pixel)[None]
        colors = ops.grid_sample(images[view, None], coordinates, cameras.size)[0]
        return colors - colors.mean(axis=(-2, -1), keepdims=True)  # Removes exposure differences.

    # The epipolar plane's normal, projected into view 1, is the normal of the epipolar line.
    baseline_end = cameras[1].world_to_camera(cameras[0].position)
    ray_ends = cameras[1].world_to_camera(corner_rays.origins + far * corner_rays.directions)
    a, b = jnp.unstack(jnp.cross(baseline_end, ray_ends)[:, :2] / cameras[1].focal, axis=-1)
    normals = jnp.stack([jnp.cos(jnp.arctan2(b, a)), jnp.sin(jnp.arctan2(b, a))], axis=-1)
    shifts = np.array(LINE_OFFSETS, np.float32)[:, None, None, None] * normals[:, None]
    patches = sample_patches(0, pixels)

    def compute_costs(depth: Array) -> Array:
        projected, in_frustum = cameras[1].project(rays.origins + depth * rays.directions)
        costs = ((sample_patches(1, projected + shifts) - patches) ** 2).sum(axis=(-2, -1))
        return jnp.where(in_frustum.all(axis=1), costs, jnp.inf)

    depths = 1 / jnp.linspace(1 / near, 1 / far, round(DEPTHS_PER_PIXEL * max(cameras.size)))
    costs = jax.lax.map(compute_costs, depths).min(axis=0)
    return costs[0] < costs[1:].min(axis=0), jnp.isfinite(costs[0])
