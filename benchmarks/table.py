"""Measures and prints the table of docs/timings.md, with one subprocess per measurement.

It resumes from the results in --work, so it can be interrupted, or run a few cases at a time.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

from benchmarks.cases import CASES, MODELS, TASKS, TRAINING_TASKS, load_config_from_flags
from benchmarks.commands import measure_command
from benchmarks.markdown import format_results
from benchmarks.timing import measure_in_subprocess, measure_reference
from nerfool_jax.attacks.optimizers import Recipe

SIDES = ("command", "peer")
DEFAULT_CASES = [name for name in CASES if not name.endswith("-small")]
DEFAULT_TASKS = ["render", "step", "plain", "adversarial"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--scene", type=Path, required=True, help="LLFF's fern, at 1008x756 or more")
    add("--untuned-scene", type=Path, help="another LLFF scene, for the untuned cases")
    for model in MODELS:
        add(f"--{model}", type=Path, nargs=2, metavar=("WEIGHTS", "CHECKOUT"))
    add("--cases", nargs="*", choices=CASES, default=DEFAULT_CASES)
    add("--tasks", nargs="*", choices=TASKS, default=DEFAULT_TASKS)
    add(
        "--sides",
        nargs="*",
        choices=SIDES,
        default=SIDES,
        help="what to time besides the API; peer is the PyTorch reference",
    )
    add(
        "--work",
        type=Path,
        default=Path("results/benchmarks"),
        help="directory for results, scenes and the cache",
    )
    return parser.parse_args()


def measure_row(arguments, case, task, row, on_cpu):
    """Yields (key, result) for each measurement that is missing from `row`.

    The caller stores each result in `row`. The API runs first, which fills the compilation cache.
    """
    weights, checkout = getattr(arguments, case.model)
    is_untuned = case is CASES[f"{case.model}-untuned"]
    scene = (is_untuned and arguments.untuned_scene) or arguments.scene
    flags = case.make_flags(task, scene, weights, arguments.work, on_cpu)
    environment, config = {"NERFOOL_CACHE": str(arguments.work)}, load_config_from_flags(flags)
    ray_count = (
        config.train.rays
        if task in TRAINING_TASKS
        else Recipe(rays=config.attack.rays).get_ray_count(case.size)
    )
    if task == "attack" and ray_count == case.cpu_rays[0]:
        yield "as", "step"
        return
    yield "work", {"rays": ray_count, "size": config.scene.size, "steps": config.attack.steps}
    measure_api = partial(
        measure_in_subprocess, "benchmarks.api", task, *flags, environment=environment
    )
    sides = {"api": measure_api}  # The reference runs next, since the machine's speed drifts.
    if task == "render" or (case.model != "mvsnerf" and task in ("step", *TRAINING_TASKS)):
        sides["peer"] = partial(measure_reference, case.model, checkout, task, flags)
    sides["command"] = lambda: measure_command(task, flags, row["api"], environment)
    for side, measure in sides.items():
        if side in ("api", *arguments.sides) and side not in row:
            yield side, measure()


def main():
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    results_file = arguments.work / "table.json"
    results = json.loads(results_file.read_text()) if results_file.exists() else {}
    if "device" not in results:
        results["device"] = measure_in_subprocess("benchmarks.api", "device")
    on_cpu = results["device"]["platform"] == "cpu"
    for name in (name for name in arguments.cases if getattr(arguments, CASES[name].model)):
        for task in (task for task in arguments.tasks if CASES[name].has_task(task)):
            row = results.setdefault(name, {}).setdefault(task, {})
            for side, result in measure_row(arguments, CASES[name], task, row, on_cpu):
                row[side] = result
                results_file.write_text(json.dumps(results, indent=1))
                print(name, task, side, result, file=sys.stderr)
    print(format_results(results))


if __name__ == "__main__":
    main()
