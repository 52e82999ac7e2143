"""Checks matmul precision on accelerators. A CPU does not round, so these inspect lowered IR."""

import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.mlir import ir

import nerfool_jax as nj
from nerfool_jax import ops
from nerfool_jax.geometry.trajectories import average_cameras
from tests.helpers.synthetic import SMALL_MODEL_OPTIONS

KEY = jax.random.key(0)
# The modules that implement network layers, where reduced precision is acceptable.
LAYER_MODULES = {"attention", "convolution", "dense", "layers"}


def find_reduced_precision_modules(function, *arguments, ops_name="xla"):
    """Returns the modules that emit a reduced-precision matmul or convolution on GPU or TPU."""
    modules = set()

    def visit(operation):
        is_matmul = operation.name in ("stablehlo.dot_general", "stablehlo.convolution")
        if is_matmul and "HIGHEST" not in str(operation):
            modules.add(Path(re.search(r'"([^"]+\.py)"', str(operation.location))[1]).stem)
        return ir.WalkResult.ADVANCE

    with jax.default_matmul_precision(None), nj.use_ops(ops_name):
        traced = jax.jit(function).trace(*arguments)
        for platform in ("cuda", "tpu"):
            traced.lower(lowering_platforms=(platform,)).compiler_ir().operation.walk(visit)
    return modules


def test_precision_check_detects_default_precision_matmul():
    assert find_reduced_precision_modules(lambda x: x @ x, jnp.eye(3)) == {"test_precision"}


@pytest.mark.parametrize("ops_name", ["xla", "gpu"])
@pytest.mark.parametrize("name", SMALL_MODEL_OPTIONS)
@pytest.mark.slow
def test_render_uses_reduced_precision_only_in_network_layers(name, ops_name, planar_scene):
    def render(model, sources, camera):
        return nj.render_view(model, sources, camera, jnp.ones((2, 2)))

    model = jax.eval_shape(partial(nj.new_model, name, **SMALL_MODEL_OPTIONS[name]), KEY)
    modules = find_reduced_precision_modules(
        render, model, planar_scene.views([1, 2, 3]), planar_scene.camera(8), ops_name=ops_name
    )
    assert {"convolution", "dense" if ops_name == "gpu" else "layers"} <= modules <= LAYER_MODULES


@pytest.mark.parametrize("ops_name", ["xla", "gpu"])
@pytest.mark.slow
def test_attack_geometry_and_gradient_use_full_precision(ops_name, stereo_model, planar_scene):
    def attack(sources, known_cameras):
        targeted = nj.Targeted(average_cameras(known_cameras), sources.images[0])
        prior = nj.DepthError(nj.DepthMaps(sources.cameras, sources.images[..., 0]))
        components = {
            "threat": nj.Poses(),
            "objective": nj.WeightedSum(((1.0, targeted), (1.0, prior))),
        }
        return nj.run_attack(
            stereo_model, sources, nj.BetweenViews(known_cameras), KEY, **components
        )

    assert not find_reduced_precision_modules(
        attack, planar_scene.views([1, 2, 3]), planar_scene.cameras, ops_name=ops_name
    )


def test_bfloat16_dense_rounds_inputs_and_accumulates_in_float32():
    x, kernel = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)
    with nj.use_ops("cpu"), ops.use_matmul_precision(bfloat16=True):
        actual, vjp = jax.vjp(lambda x, kernel: ops.dense([x], kernel)[0], x, kernel)
        gradient, _ = vjp(jnp.ones_like(actual))
    rounded = (a.astype(jnp.bfloat16).astype(np.float64) for a in (x, kernel))
    np.testing.assert_allclose(actual, np.matmul(*rounded), atol=1e-4)
    np.testing.assert_allclose(gradient[0], kernel.sum(axis=1), atol=0.2)
