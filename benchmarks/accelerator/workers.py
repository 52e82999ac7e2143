"""Measurements that compile in parallel and are timed one at a time."""

import json
import os
import subprocess
import sys
import tempfile

from benchmarks.timing import ALLOW_BYTECODE, READY_MESSAGE


class Worker:
    """A process that runs `python -m module` until it calls `wait_for_turn`, or exits."""

    def __init__(self, module, *arguments, environment=None):
        variables = os.environ | ALLOW_BYTECODE | (environment or {})
        variables |= {"BENCHMARK_WORKER": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 (It lives as long as the process.)
        self._last_line = ""
        self._process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=variables,
            text=True,
        )

    def wait_until_ready(self):
        for line in self._process.stdout:
            self._last_line = line
            if line.strip() == READY_MESSAGE:
                break

    def finish(self):
        """Returns the JSON that the process prints last, or {"error": the end of its log}."""
        output, _ = self._process.communicate("\n")
        if self._process.returncode:
            self._log.seek(0)
            return {"error": self._log.read()[-1500:]}
        return json.loads((output or self._last_line).splitlines()[-1])


def run_workers(workers):
    """Yields (key, result) for the dict `workers`, each timed while all the others are idle."""
    for worker in workers.values():
        worker.wait_until_ready()
    for key, worker in workers.items():
        yield key, worker.finish()
