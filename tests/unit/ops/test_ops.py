"""Tests each op implementation against its `xla` definition, and the dispatch between them."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, signal

import nerfool_jax as nj
from nerfool_jax import ops
from nerfool_jax.ops.dispatch import Op, get_ops_name
from nerfool_jax.runtime.profile import (
    GIB,
    make_cpu_profile,
    make_gpu_profile,
    make_tpu_profile,
    use_profile,
)
from tests.helpers.op_cases import OP_CASES, TOLERANCES, list_comparisons, measure_errors


def assert_matches_xla(case_name, ops_name):
    np.testing.assert_array_less(measure_errors(case_name, ops_name), TOLERANCES[ops_name])


@pytest.mark.parametrize(("case_name", "ops_name"), list_comparisons())
def test_implementation_matches_xla_in_value_and_vjp(case_name, ops_name):
    assert_matches_xla(case_name, ops_name)


def test_op_cases_cover_every_op():
    public_ops = {op for op in vars(ops).values() if isinstance(op, Op)}
    assert {case.op for case in OP_CASES.values()} == public_ops


@pytest.mark.parametrize("ops_name", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda y: -2 * y, lambda y: 1.1 * y - jax.lax.stop_gradient(0.1 * y), lambda y: y * jnp.nan],
    ids=["value", "gradient", "nan"],
)
def test_comparison_fails_for_a_broken_implementation(ops_name, corrupt, monkeypatch):
    correct = ops.conv3d.implementations[ops_name]
    monkeypatch.setitem(ops.conv3d.implementations, ops_name, lambda *x: corrupt(correct(*x)))
    with pytest.raises(AssertionError):
        assert_matches_xla("conv3d-stride1", ops_name)


@pytest.mark.parametrize(("padding", "boundary"), [("reflect", "mirror"), ("zeros", "constant")])
def test_conv2d_definition_matches_scipy(padding, boundary):
    rng = np.random.default_rng(0)
    image, kernel = rng.normal(size=(9, 8)), rng.normal(size=(5, 5))
    actual = ops.conv2d.definition(image[None, ..., None], kernel[..., None, None], 2, padding)
    expected = ndimage.correlate(image, kernel, mode=boundary)[::2, ::2]
    np.testing.assert_allclose(actual[0, ..., 0], expected, atol=1e-5)


def test_conv3d_definitions_match_scipy():
    rng = np.random.default_rng(0)
    volume, kernel = rng.normal(size=(4, 6, 2)), rng.normal(size=(3, 3, 3))
    inputs = volume[..., None], kernel[..., None, None]
    expected = ndimage.correlate(volume, kernel, mode="constant")[::2, ::2, ::2]
    np.testing.assert_allclose(ops.conv3d.definition(*inputs, 2)[..., 0], expected, atol=1e-5)
    dilated = np.kron(volume, np.pad([[[1]]], (0, 1)))
    expected = signal.convolve(dilated, kernel, mode="full")[1:-1, 1:-1, 1:-1]
    np.testing.assert_allclose(
        ops.conv_transpose3d.definition(*inputs)[..., 0], expected, atol=1e-5
    )


def test_cpu_elu_is_accurate_to_float32():
    x = np.concatenate([np.linspace(-40, 5, 100_001), [-1e9, 0, 1e9]]).astype(np.float32)
    elu = ops.elu.implementations["cpu"]
    expected = np.where(x > 0, x, np.expm1(np.minimum(x, 0).astype(float)))
    np.testing.assert_allclose(jax.jit(elu)(x), expected, atol=5e-7, rtol=2e-7)
    slope = jax.jit(jax.vmap(jax.grad(elu)))(x)
    np.testing.assert_allclose(slope, np.exp(np.minimum(x, 0)), atol=5e-7)
    assert np.isnan(elu(jnp.nan))


@pytest.mark.parametrize("ops_name", ["xla", "cpu", "gpu"])
def test_attention_dropout_is_unbiased(ops_name):
    query, key, value = np.random.default_rng(0).normal(size=(3, 1, 6, 2, 4)).astype(np.float32)
    keys = jax.random.split(jax.random.key(0), 4000)
    with nj.use_ops(ops_name):
        samples = jax.jit(jax.vmap(lambda rng: ops.attention(query, key, value, 0.3, rng)))(keys)
    samples = np.asarray(samples, float)
    assert samples.std(axis=0).min() > 0.01
    np.testing.assert_allclose(
        samples.mean(0), ops.attention.definition(query, key, value), atol=0.06
    )


def test_use_ops_retraces_a_jitted_function():
    cast = jax.jit(lambda x: ops.cast_activations(x))
    dtypes = []
    for name in ("xla", "gpu", "xla"):
        with nj.use_ops(name):
            dtypes.append(cast(jnp.ones(1)).dtype)
    assert dtypes == [np.float32, np.float16, np.float32]


def test_use_ops_rejects_an_unknown_name():
    with pytest.raises(nj.UserError, match=r"'cuda'\. Use one of auto, xla, cpu, gpu"):
        nj.use_ops("cuda")


@pytest.mark.slow
def test_environment_variable_sets_the_default_ops():
    program = "from nerfool_jax.ops.dispatch import get_ops_name; print(get_ops_name())"
    environment = os.environ | {"NERFOOL_OPS": "gpu"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == b"gpu\n"


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        (make_cpu_profile(16 * GIB), "cpu"),
        (make_gpu_profile(60 * GIB, 9.0), "gpu"),
        (make_gpu_profile(6 * GIB, 8.6), "gpu"),
        (make_gpu_profile(12 * GIB, 7.5), "xla"),
        (make_tpu_profile(), "xla"),
    ],
    ids=["cpu", "h100", "rtx3070", "t4", "tpu"],
)
def test_auto_selects_what_the_device_supports(profile, expected):
    with nj.use_ops("auto"), use_profile(profile):
        assert get_ops_name() == expected


@pytest.mark.parametrize("sample_count", [5, 70])
def test_early_termination_skips_only_hidden_samples(sample_count):
    # The depths double as thicknesses. The rays are opaque after 1, 19 and 47 samples, or never.
    depths = jnp.array([10, 0.5, 0.2, 0.01])[:, None] * jnp.ones(sample_count)
    depths = jnp.tile(depths, (40, 1))  # More rays than one query takes.
    query_sizes = []

    def query_field(hue, z):
        jax.debug.callback(lambda: query_sizes.append(z.size))
        return z, jnp.cos((hue + z)[..., None] * np.arange(3))

    def march(depths):
        query_sizes.clear()
        with nj.use_ops("cpu"), ops.allow_early_termination(True):
            return jax.block_until_ready(jax.jit(partial(ops.march_rays, query_field))(hue, depths))

    hue = jnp.arange(160.0)[:, None]
    expected = nj.composite(*query_field(hue, depths), depths)[0]
    thickness, rgb = march(depths)
    np.testing.assert_allclose(nj.composite(thickness, rgb, depths)[0], expected, atol=1e-4)
    np.testing.assert_array_equal(
        (thickness > 0).sum(axis=1), np.minimum([8, 24, 48, 70] * 40, sample_count)
    )
    # Segments with 160, 120, 80 and 40 active rays take 3, 2, 2 and 1 queries.
    assert sum(query_sizes) == 64 * 8 * (3 if sample_count == 5 else 3 + 2 * 2 + 3 * 2 + 3 * 1)
    assert np.isnan(march(depths.at[1, 3].set(np.nan))[0][1, 3])
