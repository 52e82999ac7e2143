"""cuDNN's convolutions on 16-bit inputs, with padding that fuses into the preceding kernel."""

import jax
from jaxtyping import Array

from nerfool_jax.ops import convolution
from nerfool_jax.ops.convolution import LAYOUT_2D, Kernel2D, Padding, Volume
from nerfool_jax.ops.gpu.dense import dense
from nerfool_jax.ops.gpu.precision import align_axis, cast_activations
from nerfool_jax.ops.layers import FeatureMaps
from nerfool_jax.ops.padding import pad_reflect


@convolution.conv2d.register("gpu")
def conv2d(
    x: FeatureMaps, kernel: Kernel2D, stride: int = 1, padding: Padding = "reflect"
) -> FeatureMaps:
    if len(kernel) == 1:  # A strided convolution would read the pixels that it skips.
        return dense([x[:, ::stride, ::stride]], kernel[0, 0])[0]
    x, kernel = align_axis(cast_activations(x), -1), align_axis(cast_activations(kernel), -2)
    margin = len(kernel) // 2
    if padding == "reflect" and margin:
        x, margin = pad_reflect(x, margin), 0
    return jax.lax.conv_general_dilated(
        x, kernel, [stride] * 2, [(margin, margin)] * 2, None, None, LAYOUT_2D, precision="default"
    )


@convolution.conv3d.register("gpu")
def conv3d(x: Volume, kernel: Array, stride: int = 1) -> Volume:
    with jax.default_matmul_precision("default"):
        return convolution.conv3d.definition(cast_activations(x), cast_activations(kernel), stride)


@convolution.conv_transpose3d.register("gpu")
def conv_transpose3d(x: Volume, kernel: Array) -> Volume:
    with jax.default_matmul_precision("default"):
        return convolution.conv_transpose3d.definition(*map(cast_activations, (x, kernel)))
