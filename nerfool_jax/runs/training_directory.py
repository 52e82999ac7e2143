"""The output directory of a training run, on a local disk or in object storage."""

import contextlib
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field

from nerfool_jax.errors import UserError
from nerfool_jax.runs.directory import LOCK_FILE, RunDirectory
from nerfool_jax.storage import remote
from nerfool_jax.storage.atomic_write import write_bytes_atomically
from nerfool_jax.storage.paths import is_remote


@dataclass
class TrainingDirectory(RunDirectory):
    """Object storage cannot release the lock of a preempted job, so there the latest job wins.

    Each job writes its own token to `LOCK_FILE`, and stops when it finds another one.
    """

    _token: bytes = field(default_factory=lambda: secrets.token_hex().encode(), init=False)

    @property
    def owned(self) -> tuple[str, ...]:
        return "checkpoints", "validation", "weights", "tensorboard", "log.jsonl"

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        if not is_remote(self.path):
            with super().lock():
                yield
            return
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if self._holds_token():
                    remote.delete_object(self.path / LOCK_FILE)

    def check_access(self) -> None:
        """Raises `OSError` if the directory is in object storage that cannot be listed."""
        if is_remote(self.path):
            remote.list_objects(self.path / "checkpoints")

    def check_lock(self) -> None:
        """Raises `UserError` if another job has opened this directory since this one did."""
        if is_remote(self.path) and not self._holds_token():
            raise UserError(
                f"output_dir={self.path} was opened by another job, so this one stops. "
                "Give each job its own output_dir."
            )

    def _write_lock_token(self) -> None:
        if is_remote(self.path):
            write_bytes_atomically(self.path / LOCK_FILE, self._token)

    def _holds_token(self) -> bool:
        try:
            return remote.read_object(self.path / LOCK_FILE) == self._token
        except FileNotFoundError:
            return False
