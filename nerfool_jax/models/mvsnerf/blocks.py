"""MVSNeRF's two convolutional networks: image features, and the U-Net over the cost volume.

Given an `axis_name`, a volume is one device's shard of the planes.
"""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from nerfool_jax import ops
from nerfool_jax.models.layers.normalization import declare_affine_parameters
from nerfool_jax.ops import Volume
from nerfool_jax.runtime.sharding import AxisName, convolve_shard

VOLUME_STRIDE = 8  # The downsampling factor of the U-Net's deepest level.


class InPlaceABN(nn.Module):
    """In-Place Activated BatchNorm as MVSNeRF runs it: always with batch statistics.

    Its leaky ReLU has the default slope, 0.01.
    """

    axis_name: AxisName

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale, bias = declare_affine_parameters(self, x)
        # Unused, but PyTorch does not load an exported checkpoint without these statistics.
        self.param("running_mean", nn.initializers.zeros, x.shape[-1:])
        self.param("running_var", nn.initializers.ones, x.shape[-1:])
        self.param("num_batches_tracked", nn.initializers.zeros, ())
        batch = x.reshape(1, -1, *x.shape[-2:])  # Batch norm is instance norm of one instance.
        y = ops.instance_norm(batch, jnp.abs(scale) + 1e-5, bias, nn.leaky_relu, self.axis_name)
        return y.reshape(x.shape)


class Block(nn.Module):
    """A convolution with zero padding, followed by `InPlaceABN`."""

    features: int
    window: tuple[int, ...]  # Two sizes for a stack of images, three for a volume.
    stride: int = 1
    axis_name: AxisName = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (*self.window, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        if len(self.window) == 3:
            convolution = partial(ops.conv3d, kernel=kernel, stride=self.stride)
            x = convolve_shard(convolution, x, self.axis_name, self.stride)
        else:
            x = ops.conv2d(x, kernel, self.stride, padding="zeros")
        return InPlaceABN(self.axis_name, name="norm")(x)


class Pointwise(nn.Module):
    """A 1x1 convolution with a bias."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param(
            "kernel", nn.initializers.lecun_normal(), (1, 1, x.shape[-1], self.features)
        )
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        return ops.dense([x], kernel[0, 0], bias)[0]


class UpBlock(nn.Module):
    """A transposed convolution to the size of `skip` and `InPlaceABN`, added to `skip`."""

    axis_name: AxisName

    @nn.compact
    def __call__(self, x: Volume, skip: Volume) -> Volume:
        shape = (3, 3, 3, skip.shape[-1], x.shape[-1])
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        x = convolve_shard(partial(ops.conv_transpose3d, kernel=kernel), x, self.axis_name)
        depth, height, width, _ = skip.shape  # Odd sizes are one less than those of `x`.
        return skip + InPlaceABN(self.axis_name, name="norm")(x[:depth, :height, :width])


class FeatureNet(nn.Module):
    """Maps normalized images to 32-channel features at a quarter of their resolution."""

    @nn.compact
    def __call__(self, x: Float[Array, "views height width 3"]) -> Float[Array, "views h w 32"]:
        x = Block(8, (3, 3), name="stage0_block0")(x)
        x = Block(8, (3, 3), name="stage0_block1")(x)
        for stage, features in ((1, 16), (2, 32)):
            x = Block(features, (5, 5), stride=2, name=f"stage{stage}_block0")(x)
            x = Block(features, (3, 3), name=f"stage{stage}_block1")(x)
            x = Block(features, (3, 3), name=f"stage{stage}_block2")(x)
        return Pointwise(32, name="output")(x)


class VolumeUNet(nn.Module):
    """The 3D U-Net without its first layer, which `PlaneSweep` applies."""

    axis_name: AxisName

    @nn.compact
    def __call__(self, x: Volume) -> Volume:
        skips = []
        for level, features in enumerate((16, 32, 64)):
            skips.append(x)
            x = Block(features, (3, 3, 3), 2, self.axis_name, name=f"down{level}")(x)
            x = Block(features, (3, 3, 3), 1, self.axis_name, name=f"across{level}")(x)
        for level in (2, 1, 0):
            x = UpBlock(self.axis_name, name=f"up{level}")(x, skips[level])
        return x
