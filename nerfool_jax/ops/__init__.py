"""The operations whose fastest formulation depends on the hardware.

The modules of this package hold each op's plain XLA definition, which is its specification.
`cpu/`, `gpu/` and `fused/` register faster implementations. Under `gpu`, the layer ops return
16-bit arrays, which `apply_module` widens again.
"""

from nerfool_jax.ops import corner_gather, cpu, fused, gpu  # noqa: F401 (They register ops.)
from nerfool_jax.ops.convolution import (
    Volume,
    conv2d,
    conv2d_float32,
    conv3d,
    conv_transpose3d,
    gaussian_blur,
)
from nerfool_jax.ops.dispatch import use_ops
from nerfool_jax.ops.execution import (
    apply_fusion_barrier,
    apply_module,
    cast_activations,
    fuse_samples,
    get_fragment_batch_size,
    map_rows,
    map_slices,
    scan_layers,
)
from nerfool_jax.ops.gpu.precision import retry_on_overflow
from nerfool_jax.ops.interpolation import grid_sample, interpolate, upsample_bilinear_2x
from nerfool_jax.ops.layers import (
    Activation,
    FeatureMaps,
    attention,
    dense,
    elu,
    fourier_features,
    instance_norm,
    layer_norm,
)
from nerfool_jax.ops.pooling import (
    broadcast_over_views,
    compute_moments,
    max_over_views,
    softmax_pool,
    sum_over_views,
)
from nerfool_jax.ops.precision import use_gradient_precision, use_matmul_precision
from nerfool_jax.ops.ray_marching import allow_early_termination, is_marching_chunked, march_rays

__all__ = [
    "Activation",
    "FeatureMaps",
    "Volume",
    "allow_early_termination",
    "apply_fusion_barrier",
    "apply_module",
    "attention",
    "broadcast_over_views",
    "cast_activations",
    "compute_moments",
    "conv2d",
    "conv2d_float32",
    "conv3d",
    "conv_transpose3d",
    "dense",
    "elu",
    "fourier_features",
    "fuse_samples",
    "gaussian_blur",
    "get_fragment_batch_size",
    "grid_sample",
    "instance_norm",
    "interpolate",
    "is_marching_chunked",
    "layer_norm",
    "map_rows",
    "map_slices",
    "march_rays",
    "max_over_views",
    "retry_on_overflow",
    "scan_layers",
    "softmax_pool",
    "sum_over_views",
    "upsample_bilinear_2x",
    "use_gradient_precision",
    "use_matmul_precision",
    "use_ops",
]
