"""The Gaussian rasterizer, against a brute-force compositor and finite differences."""

import inspect
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import nerfool_jax as nj
from nerfool_jax.runtime.profile import get_profile, use_profile
from tests.helpers.splatting import composite_gaussians


def generate_scene(seed, dtype=np.float32, count=60):
    """Overlapping Gaussians, from far below a pixel to far above the image, some out of view."""
    rng = np.random.default_rng(seed)
    pose = np.eye(4)
    pose[:3] = np.c_[Rotation.random(rng=rng).as_matrix(), rng.normal(size=3)]
    points = rng.normal([0, 0, 3], [1.5, 1, 1.5], (count, 3))
    gaussians = nj.Gaussians(
        means=points @ pose[:3, :3].T + pose[:3, 3],
        scales=np.exp(rng.uniform(-7, 1, (count, 1)) + rng.normal(size=(count, 3))),
        rotations=rng.normal(size=(count, 4)),
        opacities=rng.uniform(-0.1, 1.2, count).clip(0, 1),
        colors=rng.uniform(size=(count, 3)),
    )
    camera = nj.Camera(np.array([20.0, 23]), np.array([14.2, 8.9]), pose, np.ones(2), (19, 30))
    return jax.tree.map(lambda x: x.astype(dtype), (gaussians, camera))


def rasterize_stacked(gaussians, camera):
    raster = nj.rasterize(gaussians, camera)
    return jnp.dstack([raster.rgb, raster.depth, raster.opacity])


@pytest.fixture(params=[16, 4096], ids=["many-batches", "one-batch"])
def batch_size(request):
    """The image has 40 tiles, so a large Gaussian spans several batches of 16."""
    with use_profile(replace(get_profile(), fragments_per_batch=request.param)):
        yield


@pytest.mark.usefixtures("batch_size")
def test_rasterize_matches_brute_force_compositor():
    for seed in range(10):
        scene = generate_scene(seed, np.float64)
        expected = composite_gaussians(*scene)
        assert expected[..., -1].mean() > 0.05
        with jax.enable_x64():
            np.testing.assert_allclose(rasterize_stacked(*scene), expected, atol=1e-8)
        # Rounding can move an alpha across the threshold of 1/255.
        errors = np.abs(rasterize_stacked(*generate_scene(seed)) - expected)
        assert np.quantile(errors, 0.99) < 1e-4 and errors[..., :3].max() < 1 / 255


@pytest.mark.slow
@pytest.mark.usefixtures("batch_size")
def test_rasterize_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    scene, weights = generate_scene(0, np.float64), rng.normal(size=(19, 30, 5))
    with jax.enable_x64():
        compute_gradient = jax.grad(lambda scene: (rasterize_stacked(*scene) * weights).sum())
        gradients = jax.tree.leaves(jax.device_get(jax.jit(compute_gradient)(scene)))
    leaves, structure = jax.tree.flatten(scene)
    for index, gradient in enumerate(gradients):
        direction = 1e-8 * rng.normal(size=gradient.shape)
        after, before = (
            composite_gaussians(*structure.unflatten([*leaves[:index], x, *leaves[index + 1 :]]))
            for x in (leaves[index] + direction, leaves[index] - direction)
        )
        expected = ((after - before) * weights).sum() / 2
        assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-4, abs=1e-14)


def test_rasterize_composites_every_layer_of_a_deep_stack():
    gaussians, camera = generate_scene(0)
    center = camera.camera_to_world[:3] @ np.float32([0, 0, 2, 1])
    gaussians = gaussians.replace(
        means=np.tile(center, (60, 1)),
        scales=np.full((60, 3), 1e4, np.float32),
        opacities=np.full(60, 0.01, np.float32),
    )
    np.testing.assert_allclose(nj.rasterize(gaussians, camera).opacity, 1 - 0.99**60, rtol=1e-5)


def test_rasterize_renders_nothing_from_invisible_gaussians():
    gaussians, camera = generate_scene(0)
    assert not rasterize_stacked(gaussians.replace(opacities=0 * gaussians.opacities), camera).any()


@pytest.mark.parametrize("name", ["means", "scales", "opacities", "colors"])
def test_rasterize_does_not_hide_nan(name):
    gaussians, camera = generate_scene(0)
    getattr(gaussians, name)[:] = np.nan
    assert np.isnan(nj.rasterize(gaussians, camera).rgb).all()


def test_rasterize_names_field_of_wrong_shape():
    gaussians, camera = generate_scene(0)
    rasterize = inspect.unwrap(nj.rasterize)  # Without the tests' own shape checks.
    with pytest.raises(Exception, match=r"opacities has shape \(60, 1\)"):
        rasterize(gaussians.replace(opacities=gaussians.opacities[:, None]), camera)
