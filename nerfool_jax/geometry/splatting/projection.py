"""3D Gaussians, and their EWA projection onto an image (Zwicker et al., 2001)."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from nerfool_jax.geometry.cameras import Camera, transform_vectors
from nerfool_jax.notebook import summarize_fields

FILTER_VARIANCE = 0.3  # In square pixels. It widens every splat, so that none falls between pixels.
MAX_SLOPE = 1.3  # The projection is linearized within this multiple of the field of view.
MIN_ALPHA, MAX_ALPHA = 1 / 255, 0.99


class Gaussians(struct.PyTreeNode):
    """Anisotropic 3D Gaussians in world coordinates.

    Attributes:
        means: The centers, in scene units.
        scales: The standard deviations along each Gaussian's own axes, in scene units.
        rotations: Quaternions (w, x, y, z) of any length, from those axes to the world's.
        opacities: The peak alphas, from 0 to 1.
        colors: Any number of channels.
    """

    means: Float[Array, "count 3"]
    scales: Float[Array, "count 3"]
    rotations: Float[Array, "count 4"]
    opacities: Float[Array, " count"]
    colors: Float[Array, "count channels"]

    __repr__ = summarize_fields


def project_gaussians(
    gaussians: Gaussians, camera: Camera, near: float
) -> tuple[Float[Array, "count 6"], Float[Array, "count 2"], Float[Array, " count"]]:
    """Returns the splats, their (x, y) extents in pixels, and their z-depths.

    A splat is (x, y, a, b, c, opacity). At an offset (u, v) from its center, its alpha is
    `opacity * exp(-((a u)^2 + (b u + c v)^2) / 2)`, and below `MIN_ALPHA` beyond the extent.
    A Gaussian that is not deeper than `near` has opacity 0.
    """
    *lateral, depth = jnp.unstack(camera.world_to_camera(gaussians.means), axis=-1)
    is_culled = depth <= near
    depth = jnp.where(is_culled, 1, depth)
    to_camera = camera.camera_to_world[:3, :3].T
    axes = [
        transform_vectors(to_camera, axis) * gaussians.scales[:, index, None]
        for index, axis in enumerate(_list_axes(gaussians.rotations))
    ]
    centers, rows = [], []  # The projected covariance is M M^T, and `rows` are those of M.
    for index, (offset, side) in enumerate(zip(lateral, camera.size[::-1], strict=True)):
        focal, slope = camera.focal[index], offset / depth
        limit = MAX_SLOPE * side / (2 * jnp.abs(focal))
        centers.append(focal * slope + camera.principal_point[index])
        slope = slope.clip(-limit, limit)
        rows.append([focal / depth * (axis[:, index] - slope * axis[:, 2]) for axis in axes])
    x, y = rows
    xx, xy, yy = (_dot(*pair) for pair in ((x, x), (x, y), (y, y)))
    # By Lagrange's identity. xx * yy - xy^2 would cancel for a long, thin Gaussian.
    cross = [x[i - 2] * y[i - 1] - x[i - 1] * y[i - 2] for i in range(3)]
    determinant = _dot(cross, cross) + FILTER_VARIANCE * (xx + yy + FILTER_VARIANCE)
    xx, yy = xx + FILTER_VARIANCE, yy + FILTER_VARIANCE
    c = jnp.sqrt(xx / determinant)
    opacity = jnp.where(is_culled, 0, gaussians.opacities)
    squared_radius = 2 * jnp.log(opacity.clip(MIN_ALPHA) / MIN_ALPHA).clip(0)
    extents = jnp.sqrt(squared_radius[:, None] * jnp.stack([xx, yy], axis=-1))
    return jnp.stack([*centers, xx**-0.5, -c * xy / xx, c, opacity], axis=-1), extents, depth


def compute_alphas(
    splats: Float[Array, "count 6"],
    x: Float[Array, "count pixels"],
    y: Float[Array, "count pixels"],
) -> Float[Array, "count pixels"]:
    """Returns each splat's alpha at its pixels: 0 below `MIN_ALPHA`, and at most `MAX_ALPHA`."""
    center_x, center_y, a, b, c, opacity = jnp.unstack(splats[..., None], axis=1)
    u, v = x - center_x, y - center_y
    alpha = opacity * jnp.exp(-((a * u) ** 2 + (b * u + c * v) ** 2) / 2)
    return jnp.where(alpha < MIN_ALPHA, 0, jnp.where(alpha > MAX_ALPHA, MAX_ALPHA, alpha))


def _list_axes(quaternions: Float[Array, "count 4"]) -> list[Float[Array, "count 3"]]:
    """Returns the columns of the rotation matrices."""
    w, x, y, z = components = jnp.unstack(quaternions, axis=-1)
    k = 2 / jnp.maximum(_dot(components, components), 1e-12)  # Zero padding is the identity.
    columns = [
        [1 - k * (y * y + z * z), k * (x * y + w * z), k * (x * z - w * y)],
        [k * (x * y - w * z), 1 - k * (x * x + z * z), k * (y * z + w * x)],
        [k * (x * z + w * y), k * (y * z - w * x), 1 - k * (x * x + y * y)],
    ]
    return [jnp.stack(column, axis=-1) for column in columns]


def _dot(first: Sequence[Array], second: Sequence[Array]) -> Any:
    return sum(a * b for a, b in zip(first, second, strict=True))
