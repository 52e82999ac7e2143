"""Times one task through the command line."""

import json
import math
import tempfile
from pathlib import Path

from benchmarks.cases import RENDERING_TASKS, TRAINING_TASKS, load_config_from_flags
from benchmarks.timing import TIME_BUDGET_SECONDS, run_module

MIN_STEP_COUNT = 4


def measure_command(task, flags, api_result, environment):
    """Returns the command's times in seconds and its peak memory in GB.

    Args:
        task: A key of `TASKS`.
        flags: The config name and overrides.
        api_result: The same task's `benchmarks.api` result, which sizes the run to the time budget.
        environment: Extra environment variables.
    """
    config, encode_seconds = load_config_from_flags(flags), api_result.get("encode")
    with tempfile.TemporaryDirectory() as output_directory:

        def run_command(name, settings):
            settings = settings | {"output_dir": output_directory}
            overrides = [f"--config.{field}={value}" for field, value in settings.items()]
            _, memory, seconds = run_module(
                f"nerfool_jax.{name}", "--config", *flags, *overrides, environment=environment
            )
            return {"memory": memory, "process": seconds}

        def read_phase_seconds():
            return json.loads(Path(output_directory, "metrics.json").read_text())["seconds"]

        if task in RENDERING_TASKS:  # The process's time, plus an estimate for the skipped rays.
            stride = math.ceil(
                math.sqrt((api_result["seconds"] - encode_seconds) / (3 * TIME_BUDGET_SECONDS))
            )
            result = run_command("render", {"stride": stride})
            phases = read_phase_seconds()
            scale = math.prod(side / math.ceil(side / stride) for side in config.scene.size)
            seconds = result["process"] + (scale - 1) * (phases["render"] - encode_seconds)
            return result | {"seconds": seconds, "compile": phases["compile"]}

        step_count = max(MIN_STEP_COUNT, int(2 * TIME_BUDGET_SECONDS / api_result["seconds"]))
        if task in TRAINING_TASKS:
            interval = step_count // 2
            result = run_command(
                "train", {"train.steps": 2 * interval, "train.log_every": interval}
            )
            log_lines = Path(output_directory, "log.jsonl").read_text().splitlines()
            return result | {"seconds": json.loads(log_lines[-1])["seconds_per_step"]}

        step_count = min(step_count, config.attack.steps)
        stride = min(config.scene.size) // 8
        result = run_command("attack", {"attack.steps": step_count, "stride": stride})
        phases = read_phase_seconds()
        step_seconds = (phases["attack"] - encode_seconds) / step_count
        total_seconds = encode_seconds + step_seconds * config.attack.steps
        return result | {
            "seconds": step_seconds,
            "whole": total_seconds,
            "compile": phases["compile"],
        }
