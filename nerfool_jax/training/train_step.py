"""The train step, data-parallel over the devices of all hosts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from nerfool_jax import ops
from nerfool_jax.models.protocol import Model
from nerfool_jax.runtime.profile import get_profile
from nerfool_jax.training.device_layout import BATCH_AXIS, DeviceLayout, unreplicate
from nerfool_jax.training.example_sampler import Example
from nerfool_jax.training.losses import Adversary, compute_loss_and_gradient
from nerfool_jax.training.optimizer import (
    LearningRateSchedule,
    ParameterFlattener,
    TrainState,
    apply_gradient,
)


class StepMetrics(struct.PyTreeNode):
    """The scalar results of a step, which are equal on all devices."""

    loss: Float[Array | np.ndarray, "*devices"]
    gradient_norm: Float[Array | np.ndarray, "*devices"]
    learning_rate_factor: Float[Array | np.ndarray, "*devices"]  # On the peak rates.
    consecutive_skip_count: Int[Array | np.ndarray, "*devices"]  # 0 if the update was applied.
    stop_requested: Bool[Array | np.ndarray, "*devices"]  # On any host.


class _Hyperparameters(struct.PyTreeNode):
    """Constant during a run, but traced, so that their values are not compiled into the step."""

    schedule: LearningRateSchedule
    encoder_mask: Any  # True for the encoder's elements of the parameter vector.
    adversary: Adversary | None
    seed: Any
    clip_norm: Any


class TrainStep:
    """The compiled train step, and the `TrainState` that it keeps replicated on the devices.

    Args:
        model: The architecture and the structure of the parameters. Their values are in `state`.
        state: The initial state, on the host.
        layout: The assignment of examples to devices.
        schedule: The learning rates.
        seed: Each example's random key is derived from this and the example's index.
        clip_norm: The maximum L2 norm of the batch's gradient.
        adversary: The attack for adversarial training, or None.
        bfloat16: Enables mixed precision: bfloat16 matmul and convolution inputs.
    """

    def __init__(
        self,
        model: Model,
        state: TrainState,
        layout: DeviceLayout,
        schedule: LearningRateSchedule,
        *,
        seed: int,
        clip_norm: float = np.inf,
        adversary: Adversary | None = None,
        bfloat16: bool = False,
    ) -> None:
        self.layout, self._model = layout, model
        self._flattener = ParameterFlattener(model.params)
        device_step = partial(_run_device_step, model, self._flattener, layout, bfloat16)
        self._mapped_step = layout.map_over_devices(device_step, donate_argnums=0)
        self._compiled_step: Any = None
        encoder_mask = self._flattener.get_subtree_mask("encoder")
        hyperparameters = _Hyperparameters(
            schedule, encoder_mask, adversary, np.uint32(seed), np.float32(clip_norm)
        )
        replicated = layout.replicate((state, hyperparameters))
        self._state, self._hyperparameters = layout.put_on_devices(replicated)

    def __call__(
        self, step: int, indices: np.ndarray, examples: Example, stop_requested: bool = False
    ) -> StepMetrics:
        """Dispatches one step and returns its replicated metrics. `unreplicate` waits for them.

        Args:
            step: The number of earlier steps, for the learning-rate schedule.
            indices: The data loader's index of each example, shape (local batch,).
            examples: This host's examples, stacked on the leading axis.
            stop_requested: Whether this host received a signal. It is reduced over all hosts.
        """
        self._compiled_step = self._compiled_step or self.compile(indices, examples)
        arguments = self._make_arguments(step, indices, examples, stop_requested)
        self._state, metrics = self._compiled_step(*arguments)
        return metrics

    def lower(self, indices: np.ndarray, examples: Example) -> jax.stages.Lowered:
        """Returns the step's program for a batch of this shape, without running it."""
        return self._mapped_step.lower(*self._make_arguments(0, indices, examples, False))

    def compile(self, indices: np.ndarray, examples: Example) -> jax.stages.Compiled:
        """Compiles ahead of time, which is the only way to give `pmap` the profile's options."""
        return self.lower(indices, examples).compile(dict(get_profile().compiler_options))

    def snapshot_state(self) -> Callable[[], TrainState]:
        """Queues a copy of the state on one device, and returns a function that fetches it.

        This does not wait for the dispatched steps, and later steps may donate the original.
        """
        snapshot = _copy_arrays(jax.tree.map(lambda x: x.addressable_data(0), self._state))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self._state)
        return lambda: jax.tree.map(lambda x, s: np.asarray(x).reshape(s.shape), snapshot, shapes)

    def get_model(self) -> Model:
        """Waits for the dispatched steps and returns the model with the current parameters."""
        params = self._flattener.unflatten(unreplicate(self._state.weights), np)
        return self._model.replace(params=jax.device_put(params))

    def _make_arguments(
        self, step: int, indices: np.ndarray, examples: Example, stop_requested: bool
    ) -> tuple[Any, ...]:
        sharded_batch = self.layout.split_batch((indices.astype(np.uint32), examples))
        scalars = self.layout.replicate((np.int32(step), np.float32(stop_requested)))
        inputs = self.layout.put_on_devices((sharded_batch, *scalars))
        return self._state, self._hyperparameters, *inputs


@jax.jit
def _copy_arrays[Tree](tree: Tree) -> Tree:
    return jax.tree.map(jnp.copy, tree)


def _run_device_step(
    model: Model,
    flattener: ParameterFlattener,
    layout: DeviceLayout,
    bfloat16: bool,
    state: TrainState,
    hyperparameters: _Hyperparameters,
    local_batch: tuple[Array, Example],
    step: Array,
    stop_requested: Array,
) -> tuple[TrainState, StepMetrics]:
    """Accumulates the gradient over `local_batch`, all-reduces it once, and applies it."""
    model = model.replace(params=flattener.unflatten(state.weights))

    def accumulate_example(total: Any, indexed_example: tuple[Array, Example]) -> tuple[Any, None]:
        index, example = indexed_example
        key = jax.random.fold_in(jax.random.key(hyperparameters.seed), index)
        with ops.use_matmul_precision(bfloat16=bfloat16):
            loss, gradient = compute_loss_and_gradient(
                layout.ray_axes, model, hyperparameters.adversary, example, key
            )
        return optax.tree.add(total, (loss, flattener.flatten(gradient))), None

    zeros = jnp.zeros(()), jnp.zeros_like(state.weights)
    total, _ = jax.lax.scan(accumulate_example, zeros, local_batch)
    all_axes = BATCH_AXIS, *(layout.ray_axes or ())
    (loss, gradient), stop_count = jax.lax.psum((total, stop_requested), all_axes)
    loss, gradient = loss / layout.batch_size, gradient / layout.batch_size

    schedule = hyperparameters.schedule
    factor = schedule.compute_factor(step)
    peak_rates = jnp.where(
        hyperparameters.encoder_mask, schedule.encoder_learning_rate, schedule.learning_rate
    )
    state = apply_gradient(state, gradient, factor * peak_rates, hyperparameters.clip_norm)
    return state, StepMetrics(
        loss, jnp.linalg.norm(gradient), factor, state.consecutive_skip_count, stop_count > 0
    )
