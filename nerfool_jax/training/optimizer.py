"""The Optax training optimizer and learning-rate schedule, on the flattened parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from nerfool_jax.config import TrainConfig


class ParameterFlattener:
    """Converts between a parameter tree and one float32 vector.

    A step then needs one all-reduce and one update instead of hundreds. Unlike `ravel_pytree`, it
    also works in NumPy (`xp=np`) and on arrays keyed by dotted parameter name.
    """

    def __init__(self, params: Any) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(params)
        self._shapes = {
            jax.tree_util.keystr(path, simple=True, separator="."): np.shape(leaf)
            for path, leaf in leaves
        }
        self._sizes = [np.size(leaf) for _, leaf in leaves]

    def flatten(self, tree: Any, xp: Any = jnp) -> Any:
        """Concatenates the leaves of `tree` into a vector, with the array module `xp`."""
        return xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=xp.float32)

    def unflatten(self, vector: Any, xp: Any = jnp) -> Any:
        """Returns the parameter tree of `vector`: the inverse of `flatten`."""
        return jax.tree.unflatten(self._structure, self.unflatten_named(vector, xp).values())

    def flatten_named(self, arrays: dict[str, np.ndarray]) -> Any:
        """Returns a NumPy vector. Raises `ValueError` if a name or shape in `arrays` is wrong."""
        if {name: array.shape for name, array in arrays.items()} != self._shapes:
            raise ValueError("The array names or shapes do not match the model's parameters.")
        return self.flatten([arrays[name] for name in self._shapes], np)

    def unflatten_named(self, vector: Any, xp: Any = np) -> dict[str, Any]:
        """Splits `vector` into arrays keyed by dotted parameter name."""
        segments = xp.split(vector, np.cumsum(self._sizes)[:-1])
        return {
            name: segment.reshape(shape)
            for (name, shape), segment in zip(self._shapes.items(), segments, strict=True)
        }

    def get_subtree_mask(self, key: str) -> Bool[np.ndarray, " weights"]:
        """Returns True for the vector's elements that belong to `params[key]`."""
        return np.repeat([name.partition(".")[0] == key for name in self._shapes], self._sizes)


class LearningRateSchedule(struct.PyTreeNode):
    """The peak learning rates, a linear warm-up, and the references' decay.

    All fields are pytree leaves, so changing one does not recompile the train step.
    """

    learning_rate: Float[ArrayLike, "..."]
    encoder_learning_rate: Float[ArrayLike, "..."]
    halve_every: Int[ArrayLike, "..."]  # In steps. 0 selects a cosine decay over `step_count`.
    step_count: Int[ArrayLike, "..."]
    warmup_steps: Int[ArrayLike, "..."]

    @classmethod
    def from_config(cls, config: TrainConfig) -> LearningRateSchedule:
        """Returns the schedule that the `train.*` fields describe."""
        return cls(
            np.float32(config.learning_rate),
            np.float32(config.encoder_learning_rate),
            np.int32(config.halve_every),
            np.int32(config.steps),
            np.int32(config.warmup_steps),
        )

    def compute_factor(self, step: Int[ArrayLike, ""]) -> Float[Array, ""]:
        """Returns the factor on both learning rates after `step` steps, skipped ones included."""
        # Optax's periods must be static, so each schedule has period 1 and `step` is rescaled.
        halving = optax.exponential_decay(1.0, transition_steps=1, decay_rate=0.5)
        cosine = optax.cosine_decay_schedule(1.0, decay_steps=1)
        # The first step already has a positive rate, and step `warmup_steps` has the full one.
        warmup = jnp.minimum(1, (step + 1) / jnp.maximum(self.warmup_steps, 1))
        return warmup * jnp.where(
            jnp.greater(self.halve_every, 0),
            halving(step // jnp.maximum(self.halve_every, 1)),
            cosine(jnp.divide(step, self.step_count)),
        )


def make_optimizer(
    learning_rates: Float[ArrayLike, "..."], clip_norm: Float[ArrayLike, ""] = np.inf
) -> optax.GradientTransformation:
    """Returns Adam for a parameter vector. A non-finite update leaves weights and moments as is.

    `learning_rates` is a scalar or has one element per weight. The gradient's L2 norm is clipped
    to `clip_norm` first. The state depends on neither.
    """
    adam = optax.chain(optax.clip_by_global_norm(clip_norm), optax.adam(learning_rates))
    # Optax applies a non-finite update after this many in a row. The training loop stops earlier.
    max_consecutive_errors = np.iinfo(np.int32).max
    return optax.chain(
        optax.stateless(_mark_overflow), optax.apply_if_finite(adam, max_consecutive_errors)
    )


def _mark_overflow(gradient: Any, weights: Any) -> Array:
    """Returns NaN where Adam's second moment would overflow or a weight is not finite."""
    return jnp.where(jnp.isfinite(jnp.square(gradient) + weights), gradient, jnp.nan)


class TrainState(struct.PyTreeNode):
    """The flattened parameters and the state of `make_optimizer`."""

    weights: Float[Array | np.ndarray, "*devices weights"]
    optimizer_state: Any

    @classmethod
    def create(cls, weights: Any, adam: optax.ScaleByAdamState | None = None) -> TrainState:
        """Returns a state on the host, with a checkpoint's `adam` state or with zero moments."""
        optimizer_state = jax.device_get(make_optimizer(0.0).init(weights))
        if adam is not None:
            optimizer_state = optax.tree.set(optimizer_state, **adam._asdict())
        return cls(weights, optimizer_state)

    @property
    def adam(self) -> optax.ScaleByAdamState:
        """Adam's moments and its count of applied updates."""
        return optax.tree.get(self.optimizer_state, "ScaleByAdamState")

    @property
    def consecutive_skip_count(self) -> Any:
        """The number of non-finite updates since the last applied one. Checkpoints omit it."""
        return optax.tree.get(self.optimizer_state, "notfinite_count")


def apply_gradient(
    state: TrainState,
    gradient: Float[Array, " weights"],
    learning_rates: Float[ArrayLike, "..."],
    clip_norm: Float[ArrayLike, ""] = np.inf,
) -> TrainState:
    """Returns `state` after one update of `make_optimizer(learning_rates, clip_norm)`."""
    # `vmap` over an axis of size 1 turns the `cond` of `apply_if_finite` into a select. On a GPU,
    # a `cond` blocks the host until its predicate is ready, so the next step could not be queued.
    update = jax.vmap(make_optimizer(learning_rates, clip_norm).update, in_axes=(0, None, None))
    batched_outputs = update(gradient[None], state.optimizer_state, state.weights)
    updates, optimizer_state = jax.tree.map(lambda x: x[0], batched_outputs)
    weights: Any = optax.apply_updates(state.weights, updates)
    return TrainState(weights, optimizer_state)
