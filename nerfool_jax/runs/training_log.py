"""A training run's log: scalars in log.jsonl, and scalars and images for TensorBoard."""

import contextlib
import json
import math
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import RecordWriter, summary
from tensorboardX.proto.event_pb2 import Event, SessionLog

from nerfool_jax.runs.records import FORMAT_VERSION
from nerfool_jax.storage.atomic_write import (
    atomic_output,
    attribute_write_errors,
    write_bytes_atomically,
)
from nerfool_jax.storage.listing import list_files
from nerfool_jax.storage.paths import is_remote
from nerfool_jax.storage.remote import read_object

LOG_FILE = "log.jsonl"


class TrainingLog:
    """Appends to the logs in `directory`, for a run that starts or resumes after `step`.

    Entries beyond `step` are from a killed run. They are discarded, since those steps will repeat.
    Object storage cannot append, so such a log is written locally and then uploaded.
    """

    def __init__(self, directory: Path, step: int) -> None:
        self._directory, self._exit_stack = directory, contextlib.ExitStack()
        self._uploaded_sizes: dict[Path, int] = {}
        local_directory = directory
        if is_remote(directory):
            local_directory = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory()))
            with contextlib.suppress(FileNotFoundError):
                (local_directory / LOG_FILE).write_bytes(read_object(directory / LOG_FILE))
        self._path = local_directory / LOG_FILE
        _truncate_log(self._path, step)
        (local_directory / "tensorboard").mkdir(exist_ok=True)
        self._open_event_file(step + 1)
        # A START event makes TensorBoard purge the earlier events from this step on.
        self._write_event(step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(
        self, step: int, scalars: dict[str, float], images: dict[str, np.ndarray] | None = None
    ) -> None:
        """Logs the finite `scalars` and the uint8 (height, width, 3) `images` at `step`."""
        finite_scalars = {name: value for name, value in scalars.items() if math.isfinite(value)}
        line = json.dumps({"format_version": FORMAT_VERSION, "step": step, **finite_scalars})
        with attribute_write_errors(self._path.parent):
            with self._path.open("a") as file:
                print(line, file=file)
            for name, value in finite_scalars.items():
                self._write_event(step, summary=summary.scalar(name, value))
            for name, image in (images or {}).items():
                self._write_event(step, summary=summary.image(name, image, dataformats="HWC"))
            self._event_writer.flush()
            if images and is_remote(self._directory):  # Or each upload would repeat the images.
                self._event_writer.close()
                self._open_event_file(step)

    def upload_changes(self) -> None:
        """Uploads the files that have grown. It may run in another thread than `write`."""
        local_directory = self._path.parent
        for file in list_files(local_directory) if is_remote(self._directory) else ():
            if file.stat().st_size != self._uploaded_sizes.get(file):
                data = file.read_bytes()
                destination = self._directory / file.relative_to(local_directory).as_posix()
                write_bytes_atomically(destination, data)
                self._uploaded_sizes[file] = len(data)

    def close(self) -> None:
        """Flushes and closes the TensorBoard event file, without uploading it."""
        with self._exit_stack, attribute_write_errors(self._path.parent):
            self._event_writer.close()

    def _open_event_file(self, step: int) -> None:
        # Not SummaryWriter: a full disk kills its writer thread, and training then deadlocks.
        self._event_writer = RecordWriter(
            f"{self._path.parent}/tensorboard/events.out.tfevents.{time.time():.6f}"
        )
        self._write_event(step, file_version="brain.Event:2")

    def _write_event(self, step: int, **fields: Any) -> None:
        event = Event(wall_time=time.time(), step=step, **fields)
        self._event_writer.write(event.SerializeToString())


def _truncate_log(path: Path, last_step: int) -> None:
    """Keeps only the valid lines up to `last_step`. A killed run may have left a partial line."""
    path.touch()
    with (
        atomic_output(path) as temporary_path,
        path.open("rb") as input_file,
        temporary_path.open("wb") as output_file,
    ):
        for line in input_file:
            with contextlib.suppress(LookupError, TypeError, ValueError):
                if line.endswith(b"\n") and json.loads(line)["step"] <= last_step:
                    output_file.write(line)
