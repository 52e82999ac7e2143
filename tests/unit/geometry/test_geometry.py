import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from nerfool_jax import Camera
from nerfool_jax.geometry.poses import recenter_poses
from nerfool_jax.geometry.ray_sampling import (
    sample_depth,
    sample_hierarchical,
    sample_inverse_depth,
)
from nerfool_jax.geometry.volume_rendering import composite
from nerfool_jax.ops import interpolate, upsample_bilinear_2x

rngs = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def generate_pose(rng):
    return np.column_stack([Rotation.from_quat(rng.normal(size=4)).as_matrix(), rng.normal(size=3)])


def generate_camera(rng):
    pose = np.vstack([generate_pose(rng), [0, 0, 0, 1]])
    fields = rng.uniform(50, 90, 2), rng.uniform(20, 30, 2), pose, [1, 5]
    return Camera(*(jnp.asarray(field, jnp.float32) for field in fields), size=(40, 60))


@given(rngs)
def test_camera_project_inverts_rays_and_masks_points_behind_camera(rng):
    camera = generate_camera(rng)
    pixels = rng.uniform([1, 1], [58, 38], (5, 2)).astype(np.float32)
    points = camera.rays(pixels).points(jnp.tile(jnp.array([2.0, -2.0]), (5, 1)))
    projected, in_frustum = camera.project(points)
    np.testing.assert_allclose(projected[:, 0], pixels, atol=1e-3)
    assert in_frustum[:, 0].all() and not in_frustum[:, 1].any()
    forward = np.asarray(camera.camera_to_world)[:3, 2]
    np.testing.assert_allclose(np.asarray(points[:, 0] - camera.position) @ forward, 2, atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 7), (3, 4, 5)])
def test_interpolate_matches_scipy_with_zero_padding(shape):
    rng = np.random.default_rng(0)
    grid = rng.normal(size=shape).astype(np.float32)
    position = [rng.uniform(-2, n + 1, 200).astype(np.float32) for n in shape]
    actual = interpolate(
        jnp.asarray(grid)[None, ..., None], [jnp.asarray(p[None]) for p in position]
    )
    expected = ndimage.map_coordinates(grid, position, order=1, mode="grid-constant")
    np.testing.assert_allclose(actual[0, :, 0], expected, atol=1e-5)


def test_upsample_bilinear_2x_aligns_corners():
    image = np.random.default_rng(0).normal(size=(2, 3, 5, 2)).astype(np.float32)
    expected = ndimage.zoom(image, (1, 2, 2, 1), order=1, mode="nearest")
    np.testing.assert_allclose(upsample_bilinear_2x(jnp.asarray(image)), expected, atol=1e-5)


def test_composite_follows_beer_lambert_law_for_uniform_density():
    rgb, _, weights = composite(jnp.full((1, 50), 0.04), jnp.ones((1, 50, 3)), jnp.ones((1, 50)))
    np.testing.assert_allclose(rgb, 1 - np.exp(-2), rtol=1e-5)
    np.testing.assert_allclose(weights[0, 1:] / weights[0, :-1], np.exp(-0.04), rtol=1e-5)


@pytest.mark.parametrize("sample", [sample_depth, sample_inverse_depth])
def test_stratified_samples_are_sorted_and_in_range(sample):
    depth_range = jnp.tile(jnp.array([1.0, 9.0]), (20, 1))
    uniform, jittered = sample(depth_range, 16), sample(depth_range, 16, jax.random.key(0))
    np.testing.assert_allclose(uniform[:, (0, -1)], depth_range, rtol=1e-5)
    assert (np.diff(jittered) > 0).all() and (jittered != uniform).mean() > 0.9
    assert jittered.min() >= 1 and jittered.max() <= 9.0001


def test_sample_hierarchical_concentrates_at_surface_and_handles_empty_ray():
    depths = sample_inverse_depth(jnp.tile(jnp.array([1.0, 9.0]), (2, 1)), 16)
    refined = sample_hierarchical(depths, jnp.zeros((2, 16)).at[0, 5].set(1), 32)
    assert ((refined[0] > depths[0, 4]) & (refined[0] < depths[0, 6])).sum() >= 31
    assert np.isfinite(refined).all() and (np.diff(refined) >= 0).all()


@given(rngs)
def test_recenter_poses_preserves_relative_poses(rng):
    poses = np.stack([generate_pose(rng) for _ in range(4)])
    centered = recenter_poses(poses)
    np.testing.assert_allclose(centered[:, :3, 3].mean(axis=0), 0, atol=1e-9)
    relative = np.linalg.inv(centered[0]) @ centered[1]
    np.testing.assert_allclose(poses[0] @ relative, poses[1], atol=1e-9)
