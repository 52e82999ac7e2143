"""Compares renders and image gradients with outputs recorded from the PyTorch references."""

import jax
import numpy as np
import pytest

import nerfool_jax as nj
from benchmarks.splatting import compare_outputs, load_view
from nerfool_jax.builders.inputs import load_inputs
from tests.helpers.markers import mark_extended
from tests.helpers.synthetic import CASES, FIXTURES, write_case

pytestmark = pytest.mark.parity


@pytest.mark.parametrize(
    "name",
    mark_extended(
        [name for name in CASES if name != "mvsgaussian"],
        "gnt_depth8",
        "ibrnet_coarse_only",
        "ibrnet_ten_sources",
    ),
)
def test_color_depth_and_image_gradient_match_reference(name, tmp_path):
    inputs, stride = load_inputs(write_case(name, tmp_path)), CASES[name].stride
    sources, camera = inputs.scene.views(inputs.sources[8]), inputs.scene.camera(8)

    def compute_mean_squared_color(images, model):
        pixels = camera.pixels()[::stride, ::stride]
        render = nj.render_view(model, sources.replace(images=images), camera, pixels)
        return (render.rgb**2).mean(), render

    gradient, render = jax.jit(jax.grad(compute_mean_squared_color, has_aux=True))(
        sources.images, inputs.model
    )

    expected = np.load(FIXTURES / f"{name}.npz")
    gradient_norm = np.linalg.norm(gradient)
    cosine = (
        np.vdot(np.asarray(gradient), expected["gradient_direction"].astype(np.float32))
        / gradient_norm
    )
    psnr = -10 * np.log10(np.mean((render.rgb - expected["rgb"]) ** 2))
    assert psnr > 65
    np.testing.assert_allclose(render.depth, expected["depth"], rtol=5e-3)
    assert cosine > 0.999
    assert gradient_norm == pytest.approx(expected["gradient_length"], rel=0.01)


def test_mvsgaussian_matches_reference_network_and_brute_force_compositor(tmp_path):
    expected = dict(np.load(FIXTURES / "mvsgaussian.npz"))
    expected["gradient"] = expected["gradient"].astype(np.float32)
    agreement = compare_outputs(expected, *load_view(write_case("mvsgaussian", tmp_path)))
    assert min(agreement[name] for name in ("blended", "depth", "rgb")) > 65
    assert agreement["cosine"] > 0.999


def test_white_background_adds_transmittance(tmp_path, planar_scene):
    weights = write_case("ibrnet_coarse_only", tmp_path).model.weights
    black_model, white_model = (
        nj.load_model(weights, background=level, trained_samples=16) for level in (0, 1)
    )
    sources, rays = (
        planar_scene.views([1, 2, 3]),
        planar_scene.camera(8).rays(np.float32([[9, 9], [30, 20]])),
    )

    @jax.jit
    def render(*models):
        encoding = models[0].encode(sources)
        return [model.render_rays(encoding, rays) for model in models]

    black_outputs, white_outputs = render(black_model, white_model)
    transmittance = np.exp(-black_outputs.thickness)[:, None]
    assert transmittance.min() > 0.01
    np.testing.assert_allclose(white_outputs.rgb, black_outputs.rgb + transmittance, atol=1e-5)
