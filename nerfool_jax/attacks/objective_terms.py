"""Splits an objective into its terms, by what each reads: rays, patches or encodings."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from nerfool_jax.attacks.image_objectives import EncodingLoss
from nerfool_jax.attacks.objectives import WeightedSum
from nerfool_jax.errors import UserError
from nerfool_jax.models.protocol import Encoding, RayOutputs

Term = tuple[Any, Any]  # (weight, objective)


class ObjectiveTerms(NamedTuple):
    on_rays: list[Term]
    on_patches: list[Term]
    on_encodings: list[Term]

    @classmethod
    def split(cls, objective: Any) -> ObjectiveTerms:
        """Flattens any nested `WeightedSum`."""
        terms = cls([], [], [])
        for weight, term in _flatten(objective, 1.0):
            if isinstance(term, EncodingLoss):
                terms.on_encodings.append((weight, term))
            else:
                is_on_patches = hasattr(term, "patch_size")
                (terms.on_patches if is_on_patches else terms.on_rays).append((weight, term))
        return terms

    @property
    def patch_size(self) -> int:
        """The largest that a term asks for, or 0."""
        return max((term.patch_size for _, term in self.on_patches), default=0)

    @property
    def needs_render(self) -> bool:
        return bool(self.on_rays or self.on_patches)

    def compare_renders(
        self, attacked: RayOutputs, clean: RayOutputs, progress: ArrayLike
    ) -> Array:
        """Returns one loss per entry of the leading axis, which is a ray or a patch."""
        shape, losses = clean.depth.shape, []
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[len(shape) :]), (attacked, clean))
        for weight, term in self.on_rays:
            per_ray = _check_shape(term(*flat, progress), flat[1].depth.shape, "one number per ray")
            losses.append(weight * per_ray.reshape(shape[0], -1).mean(axis=1))
        for weight, term in self.on_patches:
            per_patch = term(attacked, clean, progress)
            losses.append(weight * _check_shape(per_patch, shape[:1], "one number per patch"))
        return jnp.stack(losses).sum(axis=0)

    def compare_encodings(self, attacked: Encoding, clean: Encoding, perturbation: Any) -> Array:
        """Returns the sum of the terms on encodings."""
        losses = [
            weight * _check_shape(term(attacked, clean, perturbation), (), "a scalar")
            for weight, term in self.on_encodings
        ]
        return jnp.stack(losses).sum()


def _flatten(objective: Any, weight: Any) -> Iterator[Term]:
    if type(objective) is not WeightedSum:
        yield weight, objective
        return
    for term_weight, term in objective.terms:
        yield from _flatten(term, weight * term_weight)


def _check_shape(losses: Any, expected: tuple[int, ...], description: str) -> Array:
    if (actual := getattr(losses, "shape", type(losses).__name__)) != expected:
        raise UserError(f"The objective must return {description}, here {expected}, not {actual}.")
    return losses
