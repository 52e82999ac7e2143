"""Every threat model keeps its budget after quantization to the 8-bit images that are saved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from scipy.spatial.transform import Rotation

import nerfool_jax as nj
from nerfool_jax.quantization import to_uint8

SHAPE = (3, 6, 5, 3)
seeds = st.integers(0, 999)


def make_random_sources(planar_scene, rng):
    levels = rng.choice([0, 1, 3, 100, 254, 255], SHAPE).astype(np.uint8)
    return levels, nj.Views(
        jnp.asarray(levels / np.float32(255)), jax.device_put(planar_scene.cameras[:3])
    )


@jax.jit
def apply_threat(threat, unprojected, sources):
    """Returns the adversarial views for a perturbation, after projection and quantization."""
    return threat.apply(threat.finish(threat.project(unprojected, sources), sources), sources)[0]


@given(st.sampled_from([nj.LInfinity, nj.L2]), st.floats(1, 40), st.floats(-3, 1), seeds)
def test_masked_threat_keeps_budget_after_quantization_and_masked_pixels_clean(
    planar_scene, norm, epsilon, size, seed
):
    rng = np.random.default_rng(seed)
    levels, sources = make_random_sources(planar_scene, rng)
    mask = (rng.random((3, 1, 1)) < 0.7) & (rng.random(SHAPE[1:3]) < 0.7)
    unprojected = rng.normal(0, 10**size, SHAPE).astype(np.float32)
    images = np.asarray(apply_threat(nj.Masked(norm(epsilon), mask), unprojected, sources).images)
    np.testing.assert_allclose(images * 255, to_uint8(images), atol=1e-3)
    change = to_uint8(images).astype(float) - levels
    norms = np.abs(change) if norm is nj.LInfinity else np.sqrt((change**2).mean(axis=(1, 2, 3)))
    assert norms.max() <= epsilon
    np.testing.assert_array_equal(images[~mask], np.asarray(sources.images)[~mask])


@pytest.mark.parametrize("size", [0.01, 0.2])
def test_l2_projection_matches_slsqp_solution(planar_scene, size):
    rng, threat = np.random.default_rng(0), nj.L2(12.0)
    _, sources = make_random_sources(planar_scene, rng)
    unprojected = rng.normal(0, size, SHAPE)
    start, clean = unprojected[1].ravel(), np.array(sources.images[1], float).ravel()
    nearest = optimize.minimize(
        lambda x: ((x - start) ** 2).sum(), 0 * start, jac=lambda x: 2 * (x - start),
        bounds=optimize.Bounds(-clean, 1 - clean), method="SLSQP", tol=1e-12,
        constraints={"type": "ineq", "fun": lambda x: len(x) * (12 / 255) ** 2 - x @ x},
    ).x  # fmt: skip
    actual = threat.project(jnp.asarray(unprojected), sources)[1].ravel()
    np.testing.assert_allclose(actual, nearest, atol=1e-4)


def test_l2_quantization_preserves_sub_level_budget(planar_scene):
    sources = planar_scene.views([1, 2])
    unprojected = jax.random.normal(jax.random.key(0), sources.images.shape)
    change = 255 * (apply_threat(nj.L2(0.5), unprojected, sources).images - sources.images)
    assert 0.45 < np.sqrt((change**2).mean()) <= 0.5


@given(st.floats(0, 90), st.floats(0, 1), st.floats(-1, 2), seeds)
def test_pose_perturbation_is_rigid_and_within_budget(
    planar_scene, rotation, translation, size, seed
):
    rng = np.random.default_rng(seed)
    _, sources = make_random_sources(planar_scene, rng)
    threat = nj.Masked(nj.Poses(rotation, translation), np.array([True, True, False]))
    unprojected = rng.normal(0, 10**size, (3, 2, 3)).astype(np.float32)
    attacked_views = apply_threat(threat, unprojected, sources)
    clean_poses, attacked_poses = (
        np.array(views.cameras.camera_to_world, float) for views in (sources, attacked_views)
    )
    relative_rotations = attacked_poses[:, :3, :3] @ clean_poses[:, :3, :3].mT
    np.testing.assert_allclose(
        relative_rotations @ relative_rotations.mT, [np.eye(3)] * 3, atol=1e-5
    )
    angles = np.degrees(Rotation.from_matrix(relative_rotations).magnitude())
    shifts = (
        np.linalg.norm((attacked_poses - clean_poses)[:, :3, 3], axis=-1)
        / sources.cameras.depth_range[:, 0]
    )
    assert angles.max() <= rotation + 1e-3 and shifts.max() <= translation + 1e-5
    if np.linalg.norm(unprojected[0, 0]) > 1:
        assert angles[0] == pytest.approx(rotation, abs=1e-3)
    np.testing.assert_array_equal(attacked_poses[2], clean_poses[2])
    np.testing.assert_array_equal(attacked_views.images, sources.images)


@pytest.mark.slow
def test_pose_gradient_matches_finite_differences_at_zero(planar_scene, stereo_model):
    sources, camera, threat = (
        planar_scene.views([1, 2, 3]),
        planar_scene.camera(8),
        nj.Poses(1.0, 0.02),
    )
    model = stereo_model.replace(params={"sharpness": jnp.float32(20)})

    @jax.jit
    def compute_loss(pose_delta):
        pixels = camera.pixels()[12:24, 16:32]
        render = nj.render_view(model, threat.apply(pose_delta, sources)[0], camera, pixels)
        return (render.rgb * jnp.linspace(-1, 1, 16)[:, None]).mean()

    gradient = jax.grad(compute_loss)(jnp.zeros((3, 2, 3)))
    step = 0.02 * gradient / np.linalg.norm(gradient)
    assert (compute_loss(step) - compute_loss(-step)) / 0.04 == pytest.approx(
        np.linalg.norm(gradient), rel=0.05
    )
