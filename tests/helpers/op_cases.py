"""Inputs for every op, and the comparison of an implementation with the `xla` definition.

`benchmarks.accelerator` runs the same comparison on a GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from nerfool_jax import ops
from nerfool_jax.models.layers.dense import Dense
from nerfool_jax.ops.dispatch import Op, use_internal_ops

# Of the norm of each output and of each gradient. Gradients under `gpu` are bfloat16.
TOLERANCES = {
    "cpu": (1e-4, 1e-4),
    "gpu": (3e-3, 2e-2),
    "gpu_fused": (3e-3, 2e-2),
    "tile": (1e-4, 1e-4),
}


class OpCase(NamedTuple):
    op: Op
    function: Callable[..., Any]  # Takes the differentiable inputs.
    shapes: tuple[tuple[int, ...], ...]


def make_case(op, *shapes, **options):
    return OpCase(op, partial(op, **options), shapes)


def apply_dense(shared, wide, narrow, kernel, bias, scale):
    return ops.dense([shared, wide, narrow], kernel, bias, scale=scale, split_indices=[3])


def apply_mlp(x, kernel, bias):
    params = {"kernel": kernel, "bias": bias}
    return ops.apply_module(nn.Sequential([Dense(9), ops.elu]), {"layers_0": params}, x)


def apply_layers(x, *gains):
    return ops.scan_layers(lambda x, gain: jnp.sin(gain * x), x, gains)


def interpolate_around_grid(grids, *coordinates):
    """About a third of the points lie outside each axis of the grid."""
    return ops.interpolate(grids, [2 * coordinate + 2 for coordinate in coordinates])


def apply_fused_block(kernel, bias, second_kernel, *inputs):
    """Has each kind of node, on 150 samples: two tiles and part of a third."""

    def apply_layers(params, per_view, per_ray, per_view_scalar):
        kernel, bias, second_kernel = params
        weights = nn.sigmoid(per_view_scalar[..., 0])
        x, logit = ops.dense(
            [per_view, per_ray], kernel / 4, bias, scale=weights, split_indices=[32]
        )
        mean, variance = ops.compute_moments(ops.elu(x), weights)
        (y,) = ops.dense(
            [ops.layer_norm(mean + variance, bias[1:], bias[:-1], 1e-6)], second_kernel
        )
        return [y, ops.softmax_pool(logit, per_view_scalar, weights > 0)]

    return ops.fuse_samples(apply_layers, (kernel, bias, second_kernel), *inputs)


def march_through_field(depths):
    return ops.march_rays(lambda _, z: (z**2, jnp.sin(z[..., None] * np.arange(1, 4))), (), depths)


def map_over_rows(x, kernel):
    return ops.map_rows(lambda rows: jnp.sin(rows @ kernel), x, max_rows=4)


def pool_with_mask(logits, values):
    mask = np.arange(3)[:, None] < np.arange(8) % 4  # From no view to all three.
    return ops.softmax_pool(3 * logits, values, mask)


def compute_weighted_moments(x, logits):
    return ops.compute_moments(x, nn.softmax(logits, axis=0) * (np.arange(8) > 0))


def normalize_offset_maps(x, scale, bias):
    return ops.instance_norm(x + 2, scale, bias, jnp.tanh)


OP_CASES = {
    "apply_fusion_barrier": make_case(ops.apply_fusion_barrier, (5, 3)),
    "apply_module": OpCase(ops.apply_module, apply_mlp, ((7, 12), (12, 9), (9,))),
    "attention-narrow": make_case(ops.attention, *[(3, 14, 4, 4)] * 3),
    "attention-odd": make_case(ops.attention, *[(3, 13, 4, 4)] * 3),
    "attention-wide": make_case(ops.attention, *[(2, 64, 4, 16)] * 3),
    "broadcast_over_views": make_case(ops.broadcast_over_views, (5, 3), view_count=4),
    "cast_activations": make_case(ops.cast_activations, (5, 3)),
    "compute_moments": OpCase(ops.compute_moments, compute_weighted_moments, ((3, 8, 5), (3, 8))),
    **{
        f"conv2d-{size}x{size}-stride{stride}-{padding}": make_case(
            ops.conv2d, (2, 8, 11, 5), (size, size, 5, 4), stride=stride, padding=padding
        )
        for size, stride in ((3, 1), (3, 2), (7, 2), (1, 2))
        for padding in ("reflect", "zeros")
    },
    # Wide enough for Winograd's algorithm. The last of several strips is short.
    "conv2d-wide-reflect": make_case(ops.conv2d, (2, 17, 126, 32), (3, 3, 32, 33)),
    "conv2d-wide-zeros": make_case(ops.conv2d, (1, 7, 5, 33), (3, 3, 33, 32), padding="zeros"),
    "conv2d-one-row": make_case(ops.conv2d, (2, 1, 2, 32), (3, 3, 32, 32)),
    "conv2d-strided-strips": make_case(ops.conv2d, (3, 21, 180, 16), (5, 5, 16, 4), stride=2),
    "conv2d_float32": make_case(ops.conv2d_float32, (1, 7, 5, 3), (3, 3, 3, 4)),
    "conv3d-stride1": make_case(ops.conv3d, (4, 5, 6, 2), (3, 3, 3, 2, 3)),
    "conv3d-narrow": make_case(ops.conv3d, (4, 5, 6, 3), (3, 3, 3, 3, 2)),
    "conv3d-stride2": make_case(ops.conv3d, (4, 5, 6, 2), (3, 3, 3, 2, 3), stride=2),
    "conv_transpose3d": make_case(ops.conv_transpose3d, (2, 3, 4, 3), (3, 3, 3, 2, 3)),
    "dense-plain": OpCase(ops.dense, lambda x, k: ops.dense([x], k), ((6, 33), (33, 1))),
    "dense-joined": OpCase(
        ops.dense, apply_dense, ((5, 10), (4, 5, 9), (4, 5, 3), (22, 12), (12,), (4, 5))
    ),
    "elu": make_case(ops.elu, (200,)),
    "fourier_features-interleaved": make_case(ops.fourier_features, (50, 3), interleaved=True),
    "fourier_features-sines-first": make_case(ops.fourier_features, (50, 3), interleaved=False),
    "fuse_samples": OpCase(
        ops.fuse_samples,
        apply_fused_block,
        ((19, 33), (33,), (32, 32), (3, 5, 30, 16), (5, 1, 3), (3, 5, 30, 1)),
    ),
    "gaussian_blur": make_case(ops.gaussian_blur, (2, 9, 12, 3), sigma=1.5),
    "instance_norm-tall": OpCase(
        ops.instance_norm, normalize_offset_maps, ((1, 75, 2, 3), (3,), (3,))
    ),
    "instance_norm": OpCase(ops.instance_norm, normalize_offset_maps, ((2, 5, 6, 3), (3,), (3,))),
    "interpolate-2d": OpCase(
        ops.interpolate, interpolate_around_grid, ((2, 5, 6, 3), *[(2, 7, 9)] * 2)
    ),
    "interpolate-3d": OpCase(
        ops.interpolate, interpolate_around_grid, ((1, 4, 5, 6, 8), *[(1, 60)] * 3)
    ),
    "layer_norm": make_case(ops.layer_norm, (4, 5, 16), (16,), (16,), epsilon=1e-2),
    "map_rows": OpCase(ops.map_rows, map_over_rows, ((6, 4, 5), (5, 2))),
    "march_rays": OpCase(ops.march_rays, march_through_field, ((4, 20),)),
    "max_over_views": make_case(ops.max_over_views, (3, 8, 5)),
    "scan_layers": OpCase(ops.scan_layers, apply_layers, ((5, 3), (3,), (3,), (3,))),
    "softmax_pool-per-channel": OpCase(ops.softmax_pool, pool_with_mask, ((3, 8, 5), (3, 8, 5))),
    "softmax_pool-shared": OpCase(ops.softmax_pool, pool_with_mask, ((3, 8, 1), (3, 8, 3))),
    "sum_over_views": make_case(ops.sum_over_views, (3, 8, 5)),
}


def list_comparisons():
    """Returns (case name, implementation name) for every implementation of every case's op."""
    return [(name, other) for name, case in OP_CASES.items() for other in case.op.implementations]


def compute_value_and_vjp(case, ops_name):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in case.shapes]

    def apply(*inputs):
        return jax.tree.map(lambda x: x.astype(jnp.float32), case.function(*inputs))

    def compute(inputs):
        with ops.use_gradient_precision():
            outputs, pull_back = jax.vjp(apply, *inputs)
            cotangents = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), outputs)
            gradients = pull_back(cotangents)
        return apply(*inputs), gradients

    with use_internal_ops(ops_name), jax.default_matmul_precision("highest"):
        return jax.device_get(jax.jit(compute)(inputs))


def measure_errors(case_name, ops_name):
    """Returns the largest relative error among the outputs, and that among the gradients."""

    def measure_error(actual, expected):
        np.testing.assert_equal(actual.shape, expected.shape)
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    results = (compute_value_and_vjp(OP_CASES[case_name], name) for name in (ops_name, "xla"))
    return tuple(np.max(jax.tree.leaves(part)) for part in jax.tree.map(measure_error, *results))
