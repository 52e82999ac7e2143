"""The training loop: resumes from a checkpoint, runs steps, and logs, saves and validates."""

import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from nerfool_jax.config import TrainConfig
from nerfool_jax.errors import UserError
from nerfool_jax.models.protocol import Model
from nerfool_jax.runtime import distributed
from nerfool_jax.runtime.backend import is_cpu_backend
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.runtime.signals import StopRequest, StopRequestedError
from nerfool_jax.training.checkpoints import Checkpoints, Position
from nerfool_jax.training.data_loader import DataLoader
from nerfool_jax.training.device_layout import unreplicate
from nerfool_jax.training.optimizer import TrainState
from nerfool_jax.training.run_writer import RunWriter
from nerfool_jax.training.train_step import StepMetrics, TrainStep

MAX_CONSECUTIVE_SKIPS = 20  # This many non-finite updates in a row abort the run.


def restore_or_initialize(
    checkpoints: Checkpoints, params: Any, batch_size: int, can_resume: bool = True
) -> tuple[Position, TrainState]:
    """Returns the primary host's latest checkpoint on every host, or step 0 with `params`.

    `batch_size` applies only to a new run. A resumed run keeps its own on any device count.
    """
    checkpoint = checkpoints.load_latest() if can_resume and distributed.is_primary_host() else None
    position, state = checkpoint or (
        Position(step=0, examples=0, batch=batch_size),
        TrainState.create(checkpoints.flattener.flatten(params, np)),
    )
    # The broadcast is limited to 32 bits, so each int64 count is sent as two int32 values.
    counts = np.array(dataclasses.astuple(position), np.int64).view(np.int32)
    counts, weights, adam = distributed.broadcast_from_primary((counts, state.weights, state.adam))
    return Position(*counts.view(np.int64).tolist()), TrainState.create(weights, adam)


class TrainingLoop:
    """Runs `train_step` from `position` until `config.steps`. Every host must call `run`.

    Args:
        config: The step count, the logging, saving and validation intervals, and the learning rate.
        train_step: The compiled step, which holds the state at `position`.
        data_loader: The source of the examples.
        position: The result of `restore_or_initialize`.
        writer: Receives the metrics and the checkpoints. None except on host 0.
        validate: Called with the model and the step at each multiple of `config.validate_every`
            before the last step. The caller validates the final model, once it has exported it.
        listener: Receives progress updates.
        stop: On a request, the loop saves a checkpoint and raises `StopRequestedError`.
    """

    def __init__(
        self,
        config: TrainConfig,
        train_step: TrainStep,
        data_loader: DataLoader,
        position: Position,
        *,
        writer: RunWriter | None,
        validate: Callable[[Model, int], None],
        listener: Listener,
        stop: StopRequest,
    ) -> None:
        self._config, self._train_step, self._data_loader = config, train_step, data_loader
        self._position, self._writer, self._validate = position, writer, validate
        self._listener, self._stop = listener, stop
        self._pending_metrics: deque[StepMetrics] = deque()  # Of steps that may still be running.
        self._unlogged_metrics: list[StepMetrics] = []
        self._last_log_time = time.perf_counter()
        self._any_host_requested_stop = False

    def run(self) -> Position:
        """Runs the remaining steps and returns the final position."""
        layout = self._train_step.layout
        batches = self._data_loader.iterate_batches(
            self._position.examples, layout.batch_size, layout.local_batch_indices
        )
        self._listener.overall("Compiling", self._position.step, self._config.steps)
        with contextlib.closing(batches):
            while self._position.step < self._config.steps:
                try:
                    indices, examples = next(batches)
                except UserError, OSError:  # An unreadable scene must not lose completed steps.
                    self._save_checkpoint()
                    raise
                step, example_count, batch_size = dataclasses.astuple(self._position)
                metrics = self._train_step(step, indices, examples, self._stop.is_requested)
                self._pending_metrics.append(metrics)
                self._position = Position(step + 1, example_count + batch_size, batch_size)
                self._run_periodic_actions()
        return self._position

    def _run_periodic_actions(self) -> None:
        config, step = self._config, self._position.step
        is_last_step = step == config.steps
        should_log, should_save, should_validate = (
            interval and step % interval == 0
            for interval in (config.log_every, config.save_every, config.validate_every)
        )
        # On an accelerator, one step stays queued while the host reads the previous step's metrics.
        should_wait = is_cpu_backend() or should_log or is_last_step
        self._fetch_metrics(max_pending_count=0 if should_wait else 1)
        # All hosts must stop at the same step, so several hosts use only the all-reduced flag.
        should_stop = self._any_host_requested_stop or (
            self._stop.is_requested and jax.process_count() == 1
        )
        if self._writer:
            self._writer.raise_if_failed()
        if should_log or is_last_step:
            self._log_metrics()
        if should_save or should_validate or is_last_step or should_stop:
            self._save_checkpoint()
        if should_stop and not is_last_step:
            if self._writer:
                self._writer.wait_until_written()
            self._listener.note(f"Saved a checkpoint at step {step}.")
            raise StopRequestedError
        if should_validate and not is_last_step:
            start_time = time.perf_counter()
            self._validate(self._train_step.get_model(), step)
            self._last_log_time += time.perf_counter() - start_time  # Not in seconds_per_step.

    def _fetch_metrics(self, max_pending_count: int) -> None:
        step, step_count = self._position.step, self._config.steps
        skip_count = 0
        while len(self._pending_metrics) > max_pending_count:
            metrics = unreplicate(self._pending_metrics.popleft())
            self._unlogged_metrics.append(metrics)
            self._any_host_requested_stop |= bool(metrics.stop_requested)
            skip_count = int(metrics.consecutive_skip_count)
            self._listener.overall(f"Step {step}, loss {metrics.loss:.2e}", step, step_count)
        if skip_count >= min(MAX_CONSECUTIVE_SKIPS, step_count):
            raise UserError(
                f"The last {skip_count} updates were not finite and were skipped. Check "
                "model.weights and the camera poses, or lower train.learning_rate."
            )

    def _log_metrics(self) -> None:
        """Logs means over the steps since the last entry, and the last step's learning rate."""
        history, now = self._unlogged_metrics, time.perf_counter()
        applied = [metrics for metrics in history if not metrics.consecutive_skip_count]
        scalars = {
            "skipped": len(history) - len(applied),
            "learning_rate": self._config.learning_rate * float(history[-1].learning_rate_factor),
            "seconds_per_step": (now - self._last_log_time) / len(history),
        }
        if applied:
            scalars["loss"] = float(np.mean([metrics.loss for metrics in applied]))
            scalars["gradient_norm"] = float(np.mean([m.gradient_norm for m in applied]))
        if self._writer:
            self._writer.log.write(self._position.step, scalars)
        self._unlogged_metrics, self._last_log_time = [], now

    def _save_checkpoint(self) -> None:
        if self._writer:
            self._writer.save_checkpoint(self._position, self._train_step.snapshot_state)
