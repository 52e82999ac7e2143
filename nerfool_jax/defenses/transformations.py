"""Input transformations, each with an exact form and a differentiable approximation."""

from abc import abstractmethod
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PRNGKeyArray

from nerfool_jax import ops
from nerfool_jax.config import DefenseConfig
from nerfool_jax.config.validated import ValidatedNode, declare_field

Images = Float[Array, "views height width 3"]


class Defense(ValidatedNode):
    """Maps 8-bit images in [0, 1] to images of the same shape and range.

    Subclasses implement `imitate`, and override `__call__` unless the exact defense is `imitate`
    rounded to 8 bits. Both take a PRNG `key` for randomized defenses.
    """

    @abstractmethod
    def imitate(self, images: Images, key: PRNGKeyArray) -> Images:
        """Returns a differentiable approximation of the defense (BPDA; Athalye et al., 2018)."""

    def __call__(self, images: Images, key: PRNGKeyArray) -> Images:
        """Returns the exact defended images, which the victim renders from."""
        return jnp.round(self.imitate(images, key) * 255) / 255


class Blur(Defense):
    """Gaussian blur with standard deviation `sigma` in pixels; static, as it sizes the kernel."""

    sigma: float = declare_field(DefenseConfig, "blur", static=True, required=True)

    def imitate(self, images: Images, key: PRNGKeyArray) -> Images:
        return ops.gaussian_blur(images, self.sigma) if self.sigma else images


class BitDepth(Defense):
    """Bit-depth reduction to `bits` per color channel."""

    bits: int = declare_field(DefenseConfig, "bits", required=True)

    def imitate(self, images: Images, key: PRNGKeyArray) -> Images:
        max_level = 2.0**self.bits - 1
        return round_straight_through(images * max_level) / max_level


class Noise(Defense):
    """Additive Gaussian noise with standard deviation `sigma` in 8-bit levels."""

    sigma: float = declare_field(DefenseConfig, "noise", required=True)

    def imitate(self, images: Images, key: PRNGKeyArray) -> Images:
        return (images + self.sigma / 255 * jax.random.normal(key, images.shape)).clip(0, 1)


class Chain(Defense):
    """Applies `defenses` in order, each with an independent key."""

    defenses: tuple[Defense, ...]

    def imitate(self, images: Images, key: PRNGKeyArray) -> Images:
        for index, defense in enumerate(self.defenses):
            images = defense.imitate(images, jax.random.fold_in(key, index))
        return images

    def __call__(self, images: Images, key: PRNGKeyArray) -> Images:
        for index, defense in enumerate(self.defenses):
            images = defense(images, jax.random.fold_in(key, index))
        return images


class _FunctionDefense(Defense):
    function: Any = struct.field(pytree_node=False)

    def imitate(self, images: Images, key: PRNGKeyArray) -> Images:
        return self.function(images, key)


def wrap_defense(defense: Any) -> Defense:
    """Returns `defense` if it is a `Defense`, or else one whose `imitate` is that function."""
    return defense if isinstance(defense, Defense) else _FunctionDefense(defense)


def round_straight_through(x: Array) -> Array:
    """Rounds `x` with a straight-through estimator: the gradient is that of the identity."""
    return jax.lax.stop_gradient(jnp.round(x)) + (x - jax.lax.stop_gradient(x))
