"""Helpers for running commands in tests."""

from pathlib import Path

import pytest

from nerfool_jax import Listener
from nerfool_jax.cli.main import main

CUSTOM_MODEL_CONFIG = str(Path(__file__).parents[2] / "examples" / "own_model.py")


class TaskRecorder(Listener):
    """Records the names of the reported tasks in `tasks`."""

    def __init__(self):
        self.tasks = set()

    def task(self, name, done, total):
        self.tasks.add(name)


def make_flags(*settings):
    """Returns a `--config.` flag for each `field=value` string."""
    return [f"--config.{setting}" for setting in settings]


def run_expecting_error(capsys, *argv):
    """Runs the CLI, asserts exit status 2 with 1 to 3 lines on stderr, and returns stderr."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main(argv)
    message = capsys.readouterr().err
    assert exit_info.value.code == 2 and 1 <= len(message.splitlines()) <= 3, message
    return message
