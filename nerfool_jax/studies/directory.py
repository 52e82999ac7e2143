"""The output directory of `sweep` and `compare`."""

import contextlib
from collections.abc import Iterator

import filelock

from nerfool_jax.runs.directory import LOCK_FILE, RunDirectory
from nerfool_jax.runs.manifest import read_description

RUNS_DIRECTORY = "runs"
OUTPUT_FILES = "results.csv", "summary.csv", "summary.md", "summary.tex", "plot.pdf", "report.html"


class StudyDirectory(RunDirectory):
    """Runs are named by their fingerprint, so any grid may add to those that are here."""

    @property
    def owned(self) -> tuple[str, ...]:
        return RUNS_DIRECTORY, *OUTPUT_FILES

    @contextlib.contextmanager
    def open_exclusively(self, command: str) -> Iterator[None]:
        """Claims the directory for `command`, after waiting for any shard that is writing here.

        Shards hold the lock only to write the tables. Each run locks its own directory.
        """
        description = {"identity": {"command": command}}
        if read_description(self.path):  # Another command might hold the lock for hours.
            self.check_run(description, overwrite=False)
        self.path.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self.path / LOCK_FILE):
            self.open_run(description, overwrite=False)
            yield
