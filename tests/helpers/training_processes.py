"""Helpers for tests that run the train command in subprocesses."""

import json
import time

import chex

from nerfool_jax.storage.orbax_io import load_arrays
from tests.helpers import toy_trainable_model
from tests.helpers.commands import make_flags
from tests.helpers.object_storage import find_free_port

CONFIG = f"{toy_trainable_model.__file__}:adversarial"
COMMAND = "from nerfool_jax.cli.main import main; main()"


def make_argv(output_directory, *settings, config=CONFIG):
    return ["train", "--config", config, *make_flags(f"output_dir={output_directory}", *settings)]


def list_host_flags(host_count):
    """Returns the flags of each host of a new cluster on loopback."""
    flags = [f"--coordinator=127.0.0.1:{find_free_port()}", f"--hosts={host_count}"]
    return [[*flags, f"--host={host}"] for host in range(host_count)]


def wait_for_exit_codes(*processes, timeout=800):
    return [process.wait(timeout) for process in processes]


def wait_for_path(path, process):
    while not path.exists():
        assert process.poll() is None
        time.sleep(0.01)


def read_log(directory):
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]


def load_last_checkpoint(directory):
    return load_arrays(max((directory / "checkpoints").glob("0*")) / "arrays")


def assert_checkpoints_close(actual_run, expected_run, rtol):
    """Compares Adam's moments too, since its updates are invariant to the gradient's scale."""
    states = map(load_last_checkpoint, (actual_run, expected_run))
    chex.assert_trees_all_close(*states, rtol=rtol, atol=rtol * 1e-4)
