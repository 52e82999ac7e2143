"""Auto-PGD (Croce and Hein, 2020), for a loss that each step estimates from random rays."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from nerfool_jax.attacks.optimizers import Recipe

WINDOW_LENGTH = 16  # Steps whose losses are averaged; one step's is too noisy to compare.
MIN_IMPROVEMENT = 0.005  # Relative; 0.02 dB of a squared error.
MAX_HALVING_COUNT = 7


class _State(NamedTuple):
    adam: Any
    loss_sum: Array  # Of the current window.
    best_loss: Array
    best_perturbation: Any
    halving_count: Array


class AutoPGD(Recipe):
    """Adam with an adaptive step size, which keeps the best iterate and stops at convergence.

    If a window's mean loss does not improve on the best window's, the step size is halved and the
    attack returns to the end of that window. It stops at the seventh halving, or after `steps`.
    The cosine schedule bounds the step size, so that a run that reaches `steps` is annealed too.
    """

    def optimizer(self, radius: Float[Array, ""]) -> optax.GradientTransformation:
        adam = optax.scale_by_adam(self.beta1, self.beta2, self.adam_epsilon)

        def initialize(perturbation: Any) -> _State:
            zero, lowest = jnp.float32(0), jnp.finfo(jnp.float32).min / 2
            return _State(adam.init(perturbation), zero, zero + lowest, perturbation, zero)

        def update(
            gradient: Any, state: _State, perturbation: Any, *, value: Array, **_: Any
        ) -> tuple[Any, _State]:
            step, loss_sum = state.adam.count, state.loss_sum - value
            loss = loss_sum / (step % WINDOW_LENGTH + 1)
            is_last = step + 1 >= self.steps
            is_window_end = is_last | ((step + 1) % WINDOW_LENGTH == 0)
            threshold = state.best_loss + MIN_IMPROVEMENT * abs(state.best_loss)
            is_stalled = is_window_end & (loss <= threshold)
            best_loss, best = optax.tree.where(
                is_window_end & (loss > state.best_loss),
                (loss, perturbation),
                (state.best_loss, state.best_perturbation),
            )
            direction, adam_state = adam.update(gradient, state.adam)
            adapted = self._get_step_size(radius, 0) * 0.5**state.halving_count
            step_size = jnp.minimum(adapted, self._get_step_size(radius, step))
            updates = optax.tree.where(
                is_stalled | is_last,
                optax.tree.sub(best, perturbation),
                optax.tree.scale(-step_size, direction),
            )
            loss_sum = jnp.where(is_window_end, 0, loss_sum)
            halving_count = state.halving_count + is_stalled
            return updates, _State(adam_state, loss_sum, best_loss, best, halving_count)

        return optax.GradientTransformationExtraArgs(initialize, update)

    def is_converged(self, optimizer_state: Any) -> Array:
        return optimizer_state.halving_count >= MAX_HALVING_COUNT

    def _find_ineffective_fields(self) -> dict[str, str]:
        return {"transform": "Auto-PGD has its own optimizer"}
