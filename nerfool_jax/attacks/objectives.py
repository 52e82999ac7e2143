"""Objectives that the attacker maximizes. They see the clean render, never the ground truth."""

from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Shaped

from nerfool_jax.attacks.depth_priors import DepthMaps
from nerfool_jax.config import AttackConfig
from nerfool_jax.config.validated import ValidatedNode, declare_field, list_concrete_values
from nerfool_jax.errors import UserError
from nerfool_jax.geometry.cameras import Camera
from nerfool_jax.models.protocol import RayOutputs


class Objective(Protocol):
    """A per-ray loss, whose mean the attack maximizes. The objective is a pytree.

    image_objectives.py has the other two kinds: on patches, and on encodings.
    """

    def __call__(
        self, attacked: RayOutputs, clean: RayOutputs, progress: ArrayLike
    ) -> Float[Array, " rays"]:
        """`progress` is the fraction of the attack's steps that are done. `clean.rays` is set."""


class ColorError(ValidatedNode):
    """The squared error against the clean render (paper, Eq. 4), summed over the model's passes.

    `transparency` is the initial weight of a term that lowers each ray's log optical thickness.
    An opaque ray's color has almost no gradient toward transparency, but the logarithm has.
    The weight decays to 0 at half of the steps: where rays stay opaque, the term only spends the
    budget, and the model would look robust. A model without a density has no such term.
    """

    transparency: float = declare_field(AttackConfig, "transparency")

    def __call__(
        self, attacked: RayOutputs, clean: RayOutputs, progress: ArrayLike = 0.0
    ) -> Float[Array, " rays"]:
        errors = [((p.rgb - clean.rgb) ** 2).mean(axis=-1) * p.valid for p in attacked.passes()]
        return jnp.stack(errors).sum(axis=0) + self.transparency * compute_opacity_loss(
            attacked, progress
        )


class DepthError(struct.PyTreeNode):
    """The squared error of depth (paper, Eq. 6), against the clean render's or a prior's.

    It is divided by the ray's near times its far depth, so the scene's units do not matter.
    """

    prior: DepthMaps | None = None

    def __call__(
        self, attacked: RayOutputs, clean: RayOutputs, progress: ArrayLike = 0.0
    ) -> Float[Array, " rays"]:
        assert clean.rays
        depth = (
            self.prior.sample_depth_along(clean.rays, clean.depth) if self.prior else clean.depth
        )
        errors = [(p.depth - depth) ** 2 * p.valid for p in attacked.passes()]
        return jnp.stack(errors).sum(axis=0) / clean.rays.depth_range.prod(axis=-1)


class Targeted(ValidatedNode):
    """A targeted attack: the render should equal `image` where `mask` is 1, and stay elsewhere.

    The image is projected from `camera` onto the clean render's surfaces, so it is consistent
    across poses. Both sides of the mask have equal weight, whatever their areas.

    Attributes:
        camera: The view that `image` shows.
        image: (height, width, 3) in [0, 1], at any resolution.
        mask: (height, width) in [0, 1]; by default all ones.
        transparency: As in `ColorError`, in proportion to how much darker a ray should become.
    """

    camera: Camera
    image: Float[ArrayLike, "height width 3"]
    mask: Shaped[ArrayLike, "height width"] | None = None
    transparency: float = declare_field(AttackConfig, "transparency")

    def __post_init__(self) -> None:
        super().__post_init__()
        shape = np.shape(self.image)
        if len(shape) != 3 or shape[2] != 3:
            raise UserError(f"Targeted's image has shape {shape}, but must be (height, width, 3).")
        for name, array in {"image": self.image, "mask": self.mask}.items():
            if array is None or isinstance(array, jax.core.Tracer):
                continue
            if not 0 <= np.min(array) <= np.max(array) <= 1:
                raise UserError(f"Targeted's {name} must have values from 0 to 1, not up to 255.")
            if name == "mask" and not np.any(array):
                raise UserError("Targeted's mask selects no pixel.")

    def __call__(
        self, attacked: RayOutputs, clean: RayOutputs, progress: ArrayLike = 0.0
    ) -> Float[Array, " rays"]:
        assert clean.rays
        image = jnp.asarray(self.image)
        mask = jnp.ones(image.shape[:2]) if self.mask is None else jnp.asarray(self.mask, float)
        surface = clean.rays.get_surface_points(clean.depth)
        color, _ = self.camera.sample_image_at_points(image, surface)
        goal_weight, is_visible = self.camera.sample_image_at_points(mask, surface)
        goal_weight *= is_visible
        expected = clean.rgb + goal_weight[:, None] * (color - clean.rgb)
        weight = goal_weight / mask.mean().clip(1e-6) + (1 - goal_weight) / (1 - mask.mean()).clip(
            0.5
        )
        darkening = (1 - expected.mean(axis=-1) / clean.rgb.mean(axis=-1).clip(1e-3)).clip(
            0, 1
        ) * goal_weight
        error = ColorError(0.0)(attacked, clean.replace(rgb=expected))
        return weight * (
            self.transparency * darkening * compute_opacity_loss(attacked, progress) - error
        )


class WeightedSum(ValidatedNode):
    """The weighted sum of objectives. `terms` holds (weight, objective) pairs."""

    terms: tuple[tuple[float, Objective], ...]

    def __post_init__(self) -> None:
        if all(list_concrete_values(weight) == [0] for weight, _ in self.terms):
            raise UserError("WeightedSum's terms need a weight other than 0.")

    def __call__(
        self, attacked: RayOutputs, clean: RayOutputs, progress: ArrayLike = 0.0
    ) -> Float[Array, " rays"]:
        losses = [weight * term(attacked, clean, progress) for weight, term in self.terms]
        return jnp.stack(losses).sum(axis=0)


def compute_opacity_loss(outputs: RayOutputs, progress: ArrayLike) -> ArrayLike:
    """Returns the transparency term of each ray; see `ColorError`."""
    if outputs.thickness is None:
        return 0.0
    return -jnp.maximum(1 - 2 * progress, 0) * jnp.log1p(outputs.thickness) * outputs.valid
