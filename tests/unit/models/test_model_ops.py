"""Tests full models with the `xla` and `gpu` ops. The other model tests use the `cpu` ops."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import nerfool_jax as nj
from nerfool_jax import ops
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.models.gnt.transformer import Transformer
from tests.helpers.markers import mark_extended
from tests.helpers.synthetic import CASES, FIXTURES, SMALL_MODEL_OPTIONS, write_case

KEY = jax.random.key(0)
PIXELS = np.float32([[9, 9], [30, 20], [17, 25]])


def compute_psnr(actual, expected):
    return -10 * np.log10(np.mean((np.asarray(actual) - expected) ** 2))


def generate_model(name, **options):
    """Returns a small model with parameters from NumPy, which avoids compiling `init`."""
    rng = np.random.default_rng(0)

    def generate_parameter(path, leaf):
        if path[-1].key == "kernel":
            return np.float32(rng.normal(size=leaf.shape) / np.prod(leaf.shape[:-1]) ** 0.5)
        return np.full(leaf.shape, 1 if path[-1].key == "scale" else 0.2, np.float32)

    shapes = jax.eval_shape(partial(nj.new_model, name, **SMALL_MODEL_OPTIONS[name] | options), KEY)
    return jax.tree.map_with_path(generate_parameter, shapes)


@pytest.mark.parametrize("name", mark_extended(SMALL_MODEL_OPTIONS, "ibrnet"))
@pytest.mark.slow
def test_xla_ops_support_jvp_and_hessian_vector_products(name, planar_scene):
    """The JVP must equal the gradient's dot product with the tangent, and the Hessian be symmetric.

    GNT shares its encoder with IBRNet, so its case uses the images as feature maps.
    """
    skips_encoder = name == "gnt"
    model = generate_model(name, **{"coarse_features": 3} if skips_encoder else {})
    sources = planar_scene.views([7, 9, 6])
    u, v = np.random.default_rng(0).normal(size=(2, *sources.images.shape)).astype(np.float32)

    @jax.jit
    def differentiate(model, images, tangent):
        def compute_loss(images):
            views = sources.replace(images=images)
            encoding = (
                nj.Encoding({"coarse": images}, views) if skips_encoder else model.encode(views)
            )
            return (model.render_rays(encoding, planar_scene.camera(8).rays(PIXELS)).rgb ** 2).sum()

        return jax.jvp(jax.value_and_grad(compute_loss), (images,), (tangent,))

    with nj.use_ops("xla"):
        (_, gradient), (jvp, hessian_u) = jax.device_get(differentiate(model, sources.images, u))
        _, (_, hessian_v) = jax.device_get(differentiate(model, sources.images, v))
    assert abs(jvp - np.vdot(gradient, u)) < 1e-3 * np.linalg.norm(gradient)
    assert abs(np.vdot(hessian_u, v) - np.vdot(hessian_v, u)) < 1e-2 * np.linalg.norm(hessian_u)


@pytest.mark.parametrize("name", ["ibrnet", "gnt_depth4", "mvsnerf"])
@pytest.mark.slow
def test_gpu_ops_render_matches_reference(name, tmp_path):
    inputs, stride = load_inputs(write_case(name, tmp_path)), CASES[name].stride
    sources, camera = inputs.scene.views(inputs.sources[8]), inputs.scene.camera(8)
    # The ResUNet's deepest maps have 3x3 pixels here, so its instance norms amplify any rounding.
    with nj.use_ops("gpu" if name == "mvsnerf" else "xla"):
        encoding = jax.jit(nj.encode)(inputs.model, sources)
    pixels, colors = camera.pixels()[::stride, ::stride], []
    for ops_name in ("gpu", "gpu_fused"):
        with nj.use_ops(ops_name):
            render = jax.jit(nj.render_view)(inputs.model, encoding, camera, pixels)
        assert render.rgb.dtype == render.depth.dtype == np.float32
        assert 50 < compute_psnr(render.rgb, np.load(FIXTURES / f"{name}.npz")["rgb"]) < 100
        colors.append(render.rgb)
    assert (colors[0] != colors[1]).any()  # The blocks did not fall back.


@pytest.mark.slow
def test_gpu_ops_preserve_gradients_below_float16_range(planar_scene):
    """Under `gpu_fused`, a gradient uses the `gpu` ops."""
    model = generate_model("mvsnerf")
    with nj.use_ops("xla"):
        encoding = jax.jit(nj.encode)(model, planar_scene.views([7, 9, 6]))

    def compute_loss(model):
        return 1e-12 * nj.render_view(model, encoding, planar_scene.camera(8), PIXELS).rgb.sum()

    gradients = []
    for name in ("gpu_fused", "xla"):
        with nj.use_ops(name):
            gradients.append(optax.tree.scale(1e12, jax.jit(jax.grad(compute_loss))(model).params))
    assert optax.tree.norm(optax.tree.sub(*gradients)) < 0.1 * optax.tree.norm(gradients[1])


class OverflowingNetwork:
    """Has activations of 1e6 in `encode` and `render_rays`. The float16 maximum is 65,504."""

    def scale(self, x):
        return ops.cast_activations(1e6 * x).astype(jnp.float32) / 1e6

    def encode(self, params, sources):
        return self.scale(sources.images.mean(axis=(0, 1, 2)))

    def render_rays(self, params, encoding, rays, key):
        rgb = self.scale(encoding.features + 0 * rays.origins)
        return nj.RayOutputs(rgb, rgb[:, 0], rgb[:, 0] > 0)


def test_gpu_ops_retry_overflowing_render_in_float32(planar_scene):
    model, sources = nj.Model(OverflowingNetwork(), None), planar_scene.views([1, 2])
    with nj.use_ops("gpu"):
        render = nj.render_view(model, sources, planar_scene.camera(8), PIXELS)
    np.testing.assert_allclose(render.rgb[0], np.mean(sources.images, axis=(0, 1, 2)), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.extended
def test_gnt_scan_matches_unrolled_layers_at_odd_depth(planar_scene):
    sources, rays = planar_scene.views([1, 2, 3]), planar_scene.camera(8).rays(PIXELS)
    depths = nj.sample_inverse_depth(rays.depth_range, 6)
    inputs = nj.observe(sources, sources.images, rays, depths), rays, depths
    transformer = Transformer(depth=5, width=16, dropout=0.0)
    with nj.use_ops("xla"):  # Initialization applies the layers one by one.
        expected, variables = jax.jit(transformer.init_with_output)(
            jax.random.key(0, impl="rbg"), *inputs
        )
        actual = jax.jit(transformer.apply)(variables, *inputs)
    chex.assert_trees_all_close(actual, expected, atol=1e-4)
