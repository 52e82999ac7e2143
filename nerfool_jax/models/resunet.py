"""The image encoder of IBRNet and GNT: three ResNet-34 stages and a two-stage U-Net decoder."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from nerfool_jax import ops
from nerfool_jax.models.layers.normalization import InstanceNorm
from nerfool_jax.models.layers.scan import scan_blocks
from nerfool_jax.ops import FeatureMaps, elu

STAGE_BLOCK_COUNTS = (3, 4, 6)  # Each stage halves the resolution and doubles the channels.


class Conv(nn.Module):
    """A reflection-padded convolution with optional instance normalization and activation."""

    features: int
    size: int = 3
    stride: int = 1
    use_bias: bool = False
    use_norm: bool = True
    activation: ops.Activation = jax.nn.identity  # Applied after normalization.

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        shape = (self.size, self.size, x.shape[-1], self.features)
        x = ops.conv2d(x, self.param("kernel", nn.initializers.lecun_normal(), shape), self.stride)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,))
            x += ops.cast_activations(jnp.broadcast_to(bias, x.shape))
        return InstanceNorm(self.activation, name="norm")(x) if self.use_norm else x


class ResidualBlock(nn.Module):
    """ResNet's basic block."""

    features: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        y = Conv(self.features, stride=self.stride, activation=nn.relu, name="first")(x)
        y = Conv(self.features, name="second")(y)
        if self.stride > 1:
            x = Conv(self.features, size=1, stride=self.stride, name="shortcut")(x)
        return nn.relu(x + y)


class DecoderBlock(nn.Module):
    """Upsamples by 2 and merges a skip connection."""

    up_features: int
    features: int

    @nn.compact
    def __call__(self, x: FeatureMaps, skip: FeatureMaps) -> FeatureMaps:
        x = Conv(self.up_features, use_bias=True, activation=elu, name="up")(
            ops.upsample_bilinear_2x(x)
        )
        x = jnp.concatenate([x, _pad_to_match(skip, x)], axis=-1)
        return Conv(self.features, use_bias=True, activation=elu, name="merge")(x)


class ResUNet(nn.Module):
    """Maps images in [0, 1] to feature maps at about a quarter of their resolution."""

    features: int
    width: int  # Channels of the first stage.

    @nn.compact
    def __call__(self, images: FeatureMaps) -> FeatureMaps:
        x = Conv(self.width, size=7, stride=2, activation=nn.relu, name="stem")(images)
        skips = []
        for stage, block_count in enumerate(STAGE_BLOCK_COUNTS):
            x = self._apply_stage(x, stage, block_count)
            skips.append(x)
        x = DecoderBlock(2 * self.width, 2 * self.width, name="decoder0")(x, skips[1])
        x = DecoderBlock(self.width, self.features, name="decoder1")(x, skips[0])
        return Conv(self.features, size=1, use_bias=True, use_norm=False, name="output")(x)

    def _apply_stage(self, x: FeatureMaps, stage: int, block_count: int) -> FeatureMaps:
        features = self.width * 2**stage
        first_name, *names = (f"stage{stage}_block{index}" for index in range(block_count))
        x = ResidualBlock(features, stride=2, name=first_name)(x)
        if self.is_initializing():
            return nn.Sequential([ResidualBlock(features, name=name) for name in names])(x)
        block_params: list[Any] = [self.get_variable("params", name) for name in names]
        return scan_blocks(ResidualBlock(features, parent=None), block_params, x)


def _pad_to_match(skip: FeatureMaps, target: FeatureMaps) -> FeatureMaps:
    """Zero-pads `skip` to the size of `target`, which is larger if an odd size was halved."""
    padding = [target.shape[axis] - skip.shape[axis] for axis in (1, 2)]
    return jnp.pad(skip, [(0, 0), *((n // 2, n - n // 2) for n in padding), (0, 0)])
