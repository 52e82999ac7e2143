"""Camera interpolation, averaging and trajectories."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.spatial.transform import Rotation, Slerp
from jaxtyping import Array, ArrayLike, Float

from nerfool_jax.geometry.cameras import Camera

# Of the von Mises weights. Higher values bring the orbit closer to each camera.
ORBIT_CONCENTRATION = 2.0


def interpolate_cameras(first: Camera, second: Camera, fraction: ArrayLike) -> Camera:
    """Interpolates from `first` (`fraction` = 0) to `second` (`fraction` = 1); paper, 5.2.

    The rotation follows slerp on the shorter arc. All other fields are interpolated linearly.
    """
    rotations = Rotation(jnp.stack([_compute_quaternion(first), _compute_quaternion(second)]))
    with jax.default_matmul_precision("highest"):  # Slerp computes norms with dot products.
        rotation = Slerp.init(jnp.array([0.0, 1.0]), rotations)(jnp.asarray(fraction))
    camera = jax.tree.map(lambda start, end: start + fraction * (end - start), first, second)
    return _replace_rotation(camera, rotation.as_quat())


@jax.jit
def average_cameras(cameras: Camera, weights: Float[ArrayLike, " cameras"] | None = None) -> Camera:
    """Returns the weighted mean of a batch of `cameras` with similar orientations."""
    quaternions = jax.vmap(_compute_quaternion)(cameras)
    # q and -q are the same rotation, so move all quaternions to one hemisphere.
    quaternions *= jnp.copysign(1, (quaternions * quaternions[0]).sum(axis=-1, keepdims=True))
    camera, quaternion = jax.tree.map(
        lambda x: jnp.average(x, axis=0, weights=weights), (cameras, quaternions)
    )
    return _replace_rotation(camera, quaternion)


def generate_orbit_trajectory(cameras: Camera, frame_count: int) -> Camera:
    """Returns `frame_count` cameras on a smooth closed orbit around the mean of `cameras`.

    Each frame is an average of `cameras`, weighted by their angular proximity to that frame.
    """
    center = average_cameras(cameras)
    right, down, _ = ((cameras.position - center.position) @ center.camera_to_world[:3, :3]).T
    frame_angles = np.linspace(0, 2 * np.pi, frame_count, endpoint=False)
    angle_offsets = frame_angles[:, None] - jnp.arctan2(down, right)
    weights = jnp.exp(ORBIT_CONCENTRATION * jnp.cos(angle_offsets))
    return jax.vmap(average_cameras, (None, 0))(cameras, weights)


def _compute_quaternion(camera: Camera) -> Float[Array, "4"]:
    with jax.default_matmul_precision("highest"):  # from_matrix normalizes with a dot product.
        return Rotation.from_matrix(camera.camera_to_world[:3, :3]).as_quat()


def _replace_rotation(camera: Camera, quaternion: Float[Array, "4"]) -> Camera:
    rotation = Rotation(quaternion / jnp.linalg.norm(quaternion)).as_matrix()
    return camera.replace(
        camera_to_world=jnp.asarray(camera.camera_to_world).at[:3, :3].set(rotation)
    )
