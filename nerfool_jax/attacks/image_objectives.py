"""Objectives that need more than independent rays: patches of pixels, or the encodings."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import dm_pix
import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Float

from nerfool_jax.attacks.objectives import compute_opacity_loss
from nerfool_jax.config import AttackConfig
from nerfool_jax.config.validated import ValidatedNode, declare_field
from nerfool_jax.errors import UserError
from nerfool_jax.metrics import lpips
from nerfool_jax.metrics.image import SSIM_WINDOW
from nerfool_jax.models.protocol import Encoding, RayOutputs


class PatchLoss(struct.PyTreeNode):
    """A custom objective on patches. For an image model, the one patch is the whole image.

    Attributes:
        function: Like any objective, but the outputs have the leading axes (patches, height,
            width), and it returns one value per patch.
        patch_size: The side of a ray model's patches, in pixels.
    """

    function: Callable[[RayOutputs, RayOutputs, ArrayLike], Array] = struct.field(pytree_node=False)
    patch_size: int = struct.field(pytree_node=False, default=16)

    def __call__(self, attacked: RayOutputs, clean: RayOutputs, progress: ArrayLike = 0.0) -> Array:
        return self.function(attacked, clean, progress)


class _PerceptualError(ValidatedNode):
    transparency: float = declare_field(AttackConfig, "transparency")

    def __call__(
        self, attacked: RayOutputs, clean: RayOutputs, progress: ArrayLike = 0.0
    ) -> Float[Array, " patches"]:
        opacity_loss = jnp.broadcast_to(compute_opacity_loss(attacked, progress), clean.depth.shape)
        errors = self._compare_patches(attacked.rgb.clip(0, 1), clean.rgb.clip(0, 1))
        return errors + self.transparency * opacity_loss.mean(axis=(1, 2))

    @abstractmethod
    def _compare_patches(self, attacked: Array, clean: Array) -> Float[Array, " patches"]: ...


class SSIMError(_PerceptualError):
    """1 - SSIM against the clean render, with `ColorError`'s transparency term.

    A patch below SSIM's 11 pixels truncates its window.
    """

    patch_size: int = struct.field(pytree_node=False, default=3)

    def _compare_patches(self, attacked: Array, clean: Array) -> Float[Array, " patches"]:
        return 1 - dm_pix.ssim(attacked, clean, filter_size=min(SSIM_WINDOW, *clean.shape[1:3]))


class LPIPSError(_PerceptualError):
    """LPIPS against the clean render, with `ColorError`'s transparency term.

    `weights` defaults to the published ones, which are downloaded on first use.
    """

    weights: Any = struct.field(default_factory=lpips.load_published_weights, repr=False)
    patch_size: int = struct.field(pytree_node=False, default=lpips.MIN_SIDE)

    def _compare_patches(self, attacked: Array, clean: Array) -> Float[Array, " patches"]:
        lpips.check_size(clean.shape[1:3])
        return lpips.compute_distances(self.weights, attacked, clean)


class EncodingLoss(struct.PyTreeNode):
    """A custom objective that renders nothing, and is evaluated once per step.

    Attributes:
        function: Maps the attacked `Encoding`, the clean one and the perturbation to a scalar.
    """

    function: Callable[[Encoding, Encoding, Any], Array] = struct.field(pytree_node=False)

    def __call__(self, attacked: Encoding, clean: Encoding, perturbation: Any) -> Array:
        return self.function(attacked, clean, perturbation)


def _compute_feature_distance(attacked: Encoding, clean: Encoding, _: Any) -> Array:
    def compare_arrays(actual: Array, expected: Array) -> Array:
        return ((actual - expected) ** 2).mean() / (expected**2).mean().clip(1e-12)

    distances = jax.tree.leaves(jax.tree.map(compare_arrays, attacked.features, clean.features))
    if not distances:
        raise UserError("The features loss needs encoder features, but encode returns none.")
    return jnp.stack(distances).mean()


class FeatureDistance(EncodingLoss):
    """The squared distance between attacked and clean encoder features, relative to the clean."""

    function: Callable[[Encoding, Encoding, Any], Array] = struct.field(
        pytree_node=False, default=_compute_feature_distance, repr=False
    )
