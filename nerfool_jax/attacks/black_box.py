"""Black-box attacks, which compare the losses of random candidates and take no gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from nerfool_jax.attacks.optimizers import Recipe
from nerfool_jax.attacks.problem import Step
from nerfool_jax.config.ineffective import STEP_FIELDS

INITIAL_BOX_SIDE, FINAL_BOX_SIDE = 0.5, 0.1  # As fractions of each side.
MAX_FREQUENCY = 0.5  # As a fraction of the Nyquist frequency.


class RandomSearch(Recipe):
    """A black-box attack: moves a random box to the budget's boundary, if that raises the loss.

    This is the Square Attack's search (Andriushchenko et al., 2020), for any threat. It reads only
    `steps`, `rays` and `restarts`.
    """

    def compute_direction(
        self, step: Step, perturbation: Any, progress: Array
    ) -> tuple[Array, Any]:
        threat = step.problem.threat
        keys = optax.tree.split_key_like(jax.random.fold_in(step.key, 1), perturbation)
        unprojected = jax.tree.map(
            lambda x, key: x + 2 * threat.radius * self._sample_move(key, x.shape, progress),
            perturbation,
            keys,
        )
        candidate = threat.project(unprojected, step.problem.sources)
        pair = jax.tree.map(lambda *leaves: jnp.stack(leaves), perturbation, candidate)
        current_loss, candidate_loss = jax.lax.map(step.compute_loss, pair)
        return current_loss, optax.tree.scale(
            candidate_loss > current_loss, optax.tree.sub(candidate, perturbation)
        )

    def optimizer(self, radius: Float[Array, ""]) -> optax.GradientTransformation:
        return optax.sgd(1.0)

    def _find_ineffective_fields(self) -> dict[str, str]:
        names = *STEP_FIELDS, "smoothing", "jitter", "transform"
        return dict.fromkeys(names, "the search takes no gradient")

    def _sample_move(self, key: Array, shape: tuple[int, ...], progress: Array) -> Array:
        """Returns a random sign per view and channel in a box of the middle axes, and 0 outside."""
        side = INITIAL_BOX_SIDE * (FINAL_BOX_SIDE / INITIAL_BOX_SIDE) ** progress
        box, positions = _sample_signs_and_fractions(key, shape)
        for axis, position in enumerate(positions, start=1):
            length = jnp.ceil(side * shape[axis])
            index = jax.lax.broadcasted_iota(jnp.float32, shape, axis)
            index -= jnp.floor(position * (shape[axis] - length + 1))
            box *= (index >= 0) & (index < length)
        return box


class DCTSearch(RandomSearch):
    """`RandomSearch` along random DCT basis functions, as in SimBA (Guo et al., 2019).

    Low frequencies pass through blurring and compression, unlike the edges of a box.
    """

    def _sample_move(self, key: Array, shape: tuple[int, ...], progress: Array) -> Array:
        wave, fractions = _sample_signs_and_fractions(key, shape)
        for axis, fraction in enumerate(fractions, start=1):
            frequency = jnp.floor(fraction * MAX_FREQUENCY * shape[axis])
            index = jax.lax.broadcasted_iota(jnp.float32, shape, axis)
            wave *= jnp.cos(jnp.pi * frequency * (index + 0.5) / shape[axis])
        return wave


def _sample_signs_and_fractions(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns a sign per view and channel, and a number in [0, 1) per middle axis of `shape`."""
    sign_key, fraction_key = jax.random.split(key)
    sign_shape = [n if axis in (0, len(shape) - 1) else 1 for axis, n in enumerate(shape)]
    signs = jax.random.rademacher(sign_key, sign_shape, jnp.float32)
    return signs, jax.random.uniform(fraction_key, (len(shape[1:-1]),))
