"""With a GPU, checks the ops and times every task beside the reference. Without one, estimates.

Every measurement has a process of its own. They compile in parallel and are timed one at a time,
so all three models together need about 16 cores and an 80 GB GPU; give fewer otherwise.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks.accelerator import report, traffic
from benchmarks.accelerator.workers import Worker, run_workers
from benchmarks.cases import CASES, MODELS, TARGET_VIEW
from benchmarks.timing import measure_in_subprocess, run_module
from nerfool_jax.config import PAPER_ATTACK

PARTS = ("ops", "accuracy", "speed", "command")
OP_SHARD_COUNT = 3
# Autotuning the ResUNet's convolutions leaves each process with a large memory pool, so the
# processes of IBRNet and GNT do not fit in 80 GB together.
MODEL_BATCHES = (("ibrnet", "mvsnerf"), ("gnt",))
# Sizes at which dozens of float32 attacks take a minute.
ACCURACY_SIZES = {"ibrnet": (378, 504), "gnt": (126, 168), "mvsnerf": (192, 288)}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    add = parser.add_argument
    add("--scene", type=Path, help="LLFF's fern, at 1008x756 or more")
    for model in MODELS:
        add(f"--{model}", type=Path, nargs=2, metavar=("WEIGHTS", "CHECKOUT"))
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--size", choices=("small", "paper", "untuned"), default="paper")
    add("--seeds", type=int, default=4, help="attacks per view and precision")
    add("--toy", action="store_true", help="try this script at a tiny size, on any device")
    add("--estimate", nargs="+", choices=MODELS, default=MODELS, help="the models, without a GPU")
    add("--memory", type=int, default=80, help="the GPU memory in GB to estimate for")
    add("--output", type=Path, help="a file for the results as JSON")
    arguments = parser.parse_args()
    arguments.models = [model for model in MODELS if getattr(arguments, model)]
    if arguments.models and not arguments.scene:
        parser.error("--scene is required together with a model")
    return arguments


def get_case(arguments, model):
    case = CASES[f"{model}-{arguments.size}"]
    if arguments.toy:
        return replace(case, size=(32, 64), training_size=None, cpu_rays=(16, 16))
    return case


def list_flags(arguments, model, task, work_directory):
    """Returns the config's name and overrides for that task."""
    case, (weights, _) = get_case(arguments, model), getattr(arguments, model)
    flags = case.make_flags(task, arguments.scene, weights, work_directory, on_cpu=arguments.toy)
    return [*flags, "--config.attack.steps=3"] if arguments.toy else flags


def list_command_flags(arguments, model, work_directory):
    """The default attack on every test view. It has no LPIPS, as the reference's time has none."""
    flags = list_flags(arguments, model, "attack", work_directory)
    flags.remove(f"--config.scene.targets={TARGET_VIEW}")
    flags.remove("--config.metrics=('psnr',)")
    return [*flags, "--config.metrics=('psnr','ssim')"]


def start_op_checks():
    return {
        ("ops", shard): Worker("benchmarks.accelerator.accuracy", "ops", shard, OP_SHARD_COUNT)
        for shard in range(OP_SHARD_COUNT)
    }


def start_accuracy_checks(arguments, models, work_directory):
    workers = {}
    for model in models if "accuracy" in arguments.parts else ():
        flags = list_command_flags(arguments, model, work_directory)
        flags = [flag for flag in flags if not flag.startswith("--config.scene.size")]
        size = min(ACCURACY_SIZES[model], get_case(arguments, model).size)
        workers["accuracy", model] = Worker(
            "benchmarks.accelerator.accuracy", "model", arguments.seeds, *flags,
            f"--config.scene.size={size}",
        )  # fmt: skip
    return workers


def start_timings(arguments, models, work_directory):
    """The reference's workers come last, when the others have freed the GPU's memory."""
    jobs = [
        (model, task)
        for model in (models if "speed" in arguments.parts else ())
        for task in report.TASKS
    ]
    with ThreadPoolExecutor() as executor:  # This writes a resized scene for each size.
        sizes = {get_case(arguments, m).get_size(task): (m, task) for m, task in jobs}
        list(executor.map(lambda job: list_flags(arguments, *job, work_directory), sizes.values()))
    workers, peers = {}, {}
    for model, task in jobs:
        flags, (_, checkout) = (
            list_flags(arguments, model, task, work_directory),
            vars(arguments)[model],
        )
        workers["api", model, task] = Worker("benchmarks.api", task, *flags)
        if task == "render" or model != "mvsnerf":
            peers["peer", model, task] = Worker("benchmarks.peer", model, checkout, task, *flags)
    return workers | peers


def time_command(arguments, model, work_directory):
    """Runs the attack command with an empty compilation cache, then with the cache that it left."""
    flags, result = list_command_flags(arguments, model, work_directory), {}
    environment = {"NERFOOL_CACHE": str(work_directory / f"cache-{model}")}
    for cache in ("cold", "warm"):
        output_directory = work_directory / f"{model}-{cache}"
        command = (
            "nerfool_jax.attack",
            "--config",
            *flags,
            f"--config.output_dir={output_directory}",
        )
        _, _, seconds = run_module(*command, environment=environment)
        metrics = json.loads((output_directory / "metrics.json").read_text())
        result[cache] = metrics["seconds"] | {"process": seconds}
    return result | {"view_count": len(metrics["views"]), "reference_steps": PAPER_ATTACK.steps}


def measure(arguments, work_directory):
    """Yields (key, result) pairs."""
    os.environ["NERFOOL_CACHE"] = str(work_directory / "cache")
    os.environ.setdefault("BENCHMARK_SECONDS", "1")
    batches = [[model for model in batch if model in arguments.models] for batch in MODEL_BATCHES]
    for index, models in enumerate([batch for batch in batches if batch] or [[]]):
        timings = start_timings(arguments, models, work_directory)
        workers = start_op_checks() if index == 0 and "ops" in arguments.parts else {}
        yield from run_workers(
            workers | start_accuracy_checks(arguments, models, work_directory) | timings
        )
        if index == 0 and models and "command" in arguments.parts:
            yield ("command", models[0]), time_command(arguments, models[0], work_directory)


def main():
    arguments, start = parse_arguments(), time.perf_counter()
    device = measure_in_subprocess("benchmarks.api", "device")
    if arguments.toy:
        os.environ["NERFOOL_OPS"] = "gpu"
    elif device["platform"] != "gpu":
        return traffic.main(*arguments.estimate, memory_gigabytes=arguments.memory)
    results = {}
    with tempfile.TemporaryDirectory() as work_directory:
        for key, result in measure(arguments, Path(work_directory)):
            results[key] = result
            print(
                f"{time.perf_counter() - start:.0f} s:",
                *key,
                result.get("error", ""),
                file=sys.stderr,
            )
            if arguments.output:
                arguments.output.write_text(json.dumps(list(results.items())))
    print(f"On {device['kind']}.\n", *report.format_results(results), sep="\n")
    return int(any("error" in result or result.get("failures") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
