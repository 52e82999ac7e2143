"""Writes a training run's log and checkpoints on host 0, without blocking the devices."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from nerfool_jax.runs.training_directory import TrainingDirectory
from nerfool_jax.runs.training_log import TrainingLog
from nerfool_jax.training.checkpoints import Checkpoints, Position
from nerfool_jax.training.optimizer import TrainState


class RunWriter:
    """A context manager with at most one write in flight. It waits for that write on exit.

    Orbax's `AsyncCheckpointer` would block the caller for several steps while it plans and copies
    hundreds of arrays, so the whole save runs in a thread.

    Args:
        directory: The run's directory, locked and opened.
        checkpoints: The checkpoints in `directory`.
        step: The step from which the run starts or resumes.
    """

    def __init__(self, directory: TrainingDirectory, checkpoints: Checkpoints, step: int) -> None:
        self.directory, self.log = directory, TrainingLog(directory.path, step)
        self._checkpoints, self._saved_step = checkpoints, step
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def save_checkpoint(
        self, position: Position, snapshot_state: Callable[[], Callable[[], TrainState]]
    ) -> None:
        """Starts to save `TrainStep.snapshot_state`'s result, unless that step is saved already."""
        if position.step > self._saved_step:
            self._saved_step, fetch_state = position.step, snapshot_state()
            self._start_write(lambda: self._checkpoints.save(position, fetch_state()))

    def upload_log(self) -> None:
        """Starts to upload the log, if the directory is in object storage."""
        self._start_write(lambda: None)

    def raise_if_failed(self) -> None:
        """Raises the exception of a write that has ended."""
        if self._pending_write and self._pending_write.done():
            self.wait_until_written()

    def wait_until_written(self) -> None:
        """Blocks until the write in flight ends, and raises its exception."""
        write, self._pending_write = self._pending_write, None
        if write:
            write.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.wait_until_written()
        finally:
            self._executor.shutdown()
            self.log.close()

    def _start_write(self, write: Callable[[], None]) -> None:
        def run_write() -> None:
            self.directory.check_lock()
            self.log.upload_changes()  # First, so that the log never ends before the checkpoint.
            write()

        self.wait_until_written()
        self._pending_write = self._executor.submit(run_write)
