"""MVSGaussian's convolutional networks: a feature pyramid, and a U-Net over a cost volume."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from nerfool_jax import ops
from nerfool_jax.ops import FeatureMaps, Volume

NORM_EPSILON = 1e-5


class FrozenBatchNorm(nn.Module):
    """Batch norm with its stored statistics, in training too, since a batch may be one example."""

    features: int

    @nn.compact
    def __call__(self) -> tuple[Array, Array]:
        """Returns the gain and the shift of each channel."""
        ones, zeros = nn.initializers.ones, nn.initializers.zeros
        initializers = {"scale": ones, "bias": zeros, "running_mean": zeros, "running_var": ones}
        scale, bias, *statistics = (
            self.param(name, initializer, (self.features,))
            for name, initializer in initializers.items()
        )
        self.param("num_batches_tracked", zeros, ())  # PyTorch requires it in a checkpoint.
        mean, variance = jax.lax.stop_gradient(statistics)
        gain = scale * jax.lax.rsqrt(variance + NORM_EPSILON)
        return gain, bias - mean * gain


class Block(nn.Module):
    """A zero-padded convolution, a batch norm that is folded into it, and a ReLU."""

    features: int
    window: tuple[int, ...]  # Two sizes for a stack of images, three for a volume.
    stride: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (*self.window, x.shape[-1], self.features)
        gain, shift = FrozenBatchNorm(self.features, name="norm")()
        kernel = gain * self.param("kernel", nn.initializers.he_normal(), shape)
        if len(self.window) == 3:
            x = ops.conv3d(x, kernel, self.stride)
        else:
            x = ops.conv2d(x, kernel, self.stride, padding="zeros")
        return ops.apply_fusion_barrier(nn.relu(x + shift.astype(x.dtype)))


class Conv(nn.Module):
    """A zero-padded 2D convolution with a bias."""

    features: int
    size: int

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        x = ops.conv2d(x, kernel, padding="zeros")
        return x + self.param("bias", nn.initializers.zeros, shape[-1:]).astype(x.dtype)


class FeaturePyramid(nn.Module):
    """A feature pyramid network (Lin et al., 2017) of three levels."""

    width: int  # The channel count at full resolution. Each coarser level doubles it.

    @nn.compact
    def __call__(self, x: FeatureMaps) -> list[FeatureMaps]:
        """Returns maps of 4 `width` channels, at a quarter, half and all of the resolution."""
        skips = []
        for level in range(3):
            features, size, stride = self.width << level, 5 if level else 3, 2 if level else 1
            x = Block(features, (size, size), stride, name=f"level{level}_block0")(x)
            x = Block(features, (3, 3), name=f"level{level}_block1")(x)
            skips.append(x)
        outputs = [Conv(4 * self.width, 1, name="lateral2")(x)]
        for level in (1, 0):
            lateral = Conv(4 * self.width, 1, name=f"lateral{level}")(skips[level])
            outputs.append(ops.upsample_bilinear_2x(outputs[-1]) + lateral)
        return outputs


class ImageEncoder(nn.Module):
    """Maps images in [0, 1] to 32, 16 and 8 channels at 1/4, 1/2 and all of their resolution."""

    @nn.compact
    def __call__(self, images: FeatureMaps) -> list[FeatureMaps]:
        quarter, half, full = FeaturePyramid(8, name="pyramid")(2 * images - 1)
        return [quarter, Conv(16, 3, name="smooth1")(half), Conv(8, 3, name="smooth0")(full)]


class UpBlock(nn.Module):
    """A transposed convolution and a batch norm, added to `skip`."""

    @nn.compact
    def __call__(self, x: Volume, skip: Volume) -> Volume:
        shape = (3, 3, 3, skip.shape[-1], x.shape[-1])
        gain, shift = FrozenBatchNorm(skip.shape[-1], name="norm")()
        kernel = gain[:, None] * self.param("kernel", nn.initializers.he_normal(), shape)
        x = ops.conv_transpose3d(x, kernel)[: len(skip)]  # An odd plane count was rounded up.
        return skip + x + shift.astype(x.dtype)


class VolumeUNet(nn.Module):
    """Maps a cost volume to eight features and a depth logit per voxel."""

    level_count: int

    @nn.compact
    def __call__(self, costs: Volume) -> tuple[Volume, Array]:
        x, skips = Block(8, (3, 3, 3), name="stem")(costs), []
        for level in range(self.level_count):
            skips.append(x)
            x = Block(16 << level, (3, 3, 3), 2, name=f"down{level}")(x)
            x = Block(16 << level, (3, 3, 3), name=f"across{level}")(x)
        for level in reversed(range(self.level_count)):
            x = UpBlock(name=f"up{level}")(x, skips[level])
        return _Head(8, name="features")(x), _Head(1, name="depth")(x)[..., 0]


class _Head(nn.Module):
    features: int

    @nn.compact
    def __call__(self, x: Volume) -> Volume:
        shape = (3, 3, 3, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape)
        return ops.conv3d(x, kernel).astype(jnp.float32)
