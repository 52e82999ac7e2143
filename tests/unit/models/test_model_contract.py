"""The contract that rendering, attacks and training require of every model."""

from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nerfool_jax as nj
from nerfool_jax.builders.inputs import load_inputs
from tests.helpers.synthetic import write_case

BUILT_IN_CASES = [
    pytest.param("ibrnet", marks=pytest.mark.slow),
    pytest.param("gnt_fine", marks=pytest.mark.extended),
    pytest.param("mvsnerf", marks=pytest.mark.slow),
]

render_rays = jax.jit(nj.Model.render_rays)


@pytest.fixture(scope="module", params=[*BUILT_IN_CASES, "custom"])
def case(request, tmp_path_factory, stereo_model, planar_scene):
    if request.param == "custom":
        model, sources, camera = stereo_model, planar_scene.views([1, 2, 3]), planar_scene.camera(8)
    else:
        inputs = load_inputs(write_case(request.param, tmp_path_factory.mktemp(request.param)))
        model, sources = inputs.model, inputs.scene.views(inputs.sources[8])
        camera = inputs.scene.camera(8)
    pixels = camera.pixels()[5:29:3, 9]
    return SimpleNamespace(
        name=request.param, model=model, sources=sources, camera=camera, pixels=pixels,
        rays=camera.rays(pixels), encoding=nj.encode(model, sources),
    )  # fmt: skip


def test_render_rays_has_expected_shapes_and_is_deterministic(case):
    first = render_rays(case.model, case.encoding, case.rays)
    second = render_rays(case.model, nj.encode(case.model, case.sources), case.rays)
    for outputs in first.passes():
        chex.assert_shape([outputs.rgb, outputs.depth, outputs.valid], [(8, 3), (8,), (8,)])
        assert (outputs.rgb.dtype, outputs.valid.dtype) == (np.float32, bool)
        assert outputs.valid.any() and (outputs.depth > 0).all()
    chex.assert_trees_all_equal(first, second)


def test_render_view_is_independent_of_chunking_and_sharding(case):
    unchunked = render_rays(case.model, case.encoding, case.rays)
    image = nj.render_view(case.model, case.encoding, case.camera)
    chex.assert_shape(image.rgb, (*case.camera.size, 3))
    np.testing.assert_allclose(image.rgb[5:29:3, 9], unchunked.rgb, atol=2e-4)
    np.testing.assert_allclose(image.depth[5:29:3, 9], unchunked.depth, rtol=1e-3)


def test_sample_colors_matches_render_or_mix_rejects_model(case):
    if case.name in ("gnt_fine", "custom"):
        with pytest.raises(nj.UserError, match="gives no density"):
            nj.mix(case.model, density=case.encoding, color=case.encoding)
        return
    outputs, model = render_rays(case.model, case.encoding, case.rays), case.model
    depths, weights = outputs.samples.depths, outputs.samples.shares
    colors = jax.jit(model.network.sample_colors)(model.params, case.encoding, case.rays, depths)
    np.testing.assert_allclose((weights[..., None] * colors).sum(axis=1), outputs.rgb, atol=1e-4)


def test_render_rays_key_enables_randomness(case):
    first, same_seed, other_seed = (
        render_rays(case.model, case.encoding, case.rays, jax.random.key(seed)).rgb
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, same_seed)
    assert np.isfinite(first).all() and (first != other_seed).any()


def test_attack_gradient_is_finite_and_nonzero_with_degenerate_rays(case):
    # Ray 0 points backward, ray 1 lies in a source's camera plane, and ray 2 starts at its center.
    source = case.sources.cameras.camera_to_world[0]
    rays = case.rays.replace(
        origins=case.rays.origins.at[1:3].set(source[:3, 3]),
        directions=case.rays.directions.at[0].multiply(-1).at[1].set(source[:3, 0]),
    )
    initial, result = (
        nj.run_attack(
            case.model, case.encoding, nj.RayBatch(rays), jax.random.key(0),
            objective=nj.ColorError(transparency=0.0), recipe=nj.Recipe(steps=steps, rays=8),
        )
        for steps in (0, 4)
    )  # fmt: skip
    assert np.isfinite(result.perturbation).all()
    assert (result.perturbation != initial.perturbation).mean() > 0.02
    assert result.losses[-1] > result.losses[0] > 0


def test_save_model_round_trip_preserves_model(case, tmp_path):
    nj.save_model(case.model, tmp_path / "saved")
    chex.assert_trees_all_equal(nj.load_params(tmp_path / "saved"), case.model.params)
    if case.name == "custom":
        with pytest.raises(nj.UserError, match="custom model"):
            nj.load_model(tmp_path / "saved")
        return
    loaded = nj.load_model(tmp_path / "saved")
    assert loaded.network == case.model.network
    chex.assert_trees_all_equal(loaded.params, case.model.params)


@pytest.mark.parametrize("size", [(33, 47), (50, 38)])
def test_render_view_accepts_any_image_size(case, size):
    cameras = case.sources.cameras.replace(size=size)
    sources = nj.Views(jnp.zeros((3, *size, 3)), cameras)
    render = jax.eval_shape(nj.render_view, case.model, sources, cameras[0])
    chex.assert_shape(render.rgb, (*size, 3))
