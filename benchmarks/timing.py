"""Times function calls within a time budget, and runs measurements in subprocesses."""

import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial

TIME_BUDGET_SECONDS = float(
    os.environ.get("BENCHMARK_SECONDS", 3)
)  # Minimum seconds per measurement.
IS_WORKER = "BENCHMARK_WORKER" in os.environ
READY_MESSAGE = "ready"
# Gives JAX and PyTorch transparent huge pages, even where Linux enables them only on madvise.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Without bytecode files, every process spends seconds compiling JAX's source.
ALLOW_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
# Keeps PyTorch's freed memory instead of faulting it in again: its fastest setting on a CPU.
# GNT's gradients do not fit in memory with it.
RETAIN_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**35)}


def wait_for_turn():
    """In a `Worker`, blocks until all workers have compiled and the earlier ones have finished."""
    if IS_WORKER:
        print(READY_MESSAGE, flush=True)
        sys.stdin.readline()


def time_call(function):
    """Returns the wall-clock seconds of `function()`."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median_seconds(function, budget=TIME_BUDGET_SECONDS):
    """Returns the median seconds of `function()` over `budget` seconds, after one warm-up call."""
    seconds = [time_call(function), time_call(function)]
    while sum(seconds[1:]) < budget:
        seconds.append(time_call(function))
    return statistics.median(seconds[1:])


def extrapolate_render_seconds(render, pixel_count):
    """Extrapolates the seconds of `render(pixel_count)` from a count that takes `BUDGET`."""
    count = min(512, pixel_count)
    while (
        seconds := time_call(partial(render, count))
    ) < TIME_BUDGET_SECONDS and count < pixel_count:
        count = min(
            pixel_count,
            count * 2 ** max(1, int(2 * TIME_BUDGET_SECONDS / seconds).bit_length() - 1),
        )
    return seconds * pixel_count / count


def run_module(module, *arguments, environment=None):
    """Runs a Python module; returns its output, its peak memory in GB and its seconds."""
    start_time, command = time.perf_counter(), [sys.executable, "-m", module, *map(str, arguments)]
    variables = os.environ | HUGE_PAGES | ALLOW_BYTECODE | (environment or {})
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=variables)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return output, usage.ru_maxrss * 1024 / 1e9, time.perf_counter() - start_time


def measure_in_subprocess(*command, **options):
    """Runs a module as `run` does. Returns its last output line as JSON, and its peak memory."""
    output, memory, _ = run_module(*command, **options)
    return {"memory": memory} | json.loads(output.splitlines()[-1])


def measure_reference(model, checkout, task, flags):
    """Returns the result of `benchmarks.peer`, which times `task` in the PyTorch reference."""
    environment = RETAIN_FREED_MEMORY if task == "render" or model != "gnt" else {}
    return measure_in_subprocess(
        "benchmarks.peer", model, checkout, task, *flags, environment=environment
    )
