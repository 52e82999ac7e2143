"""Measures how the attack command's time and memory scale when one setting grows tenfold.

    python -m benchmarks.scaling llff_ibrnet --config.scene.path=flower

The scene needs 21 views besides its test views. Compilation time is excluded. Where memory
matters, a first run fills the compilation cache, since compiling needs more memory than attacking.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import run_module

BASE_SETTINGS = {
    "scene.size": (96, 128),
    "scene.targets": (8,),
    "scene.num_sources": 2,
    "attack.steps": 4,
    "attack.rays": 512,
    "metrics": ("psnr",),
}
TENFOLD_SETTINGS = {
    "scene.size": (304, 404),
    "scene.targets": tuple(range(10)),
    "scene.num_sources": 20,
    "attack.steps": 40,
    "attack.rays": 5120,
}


def measure_attack(flags, settings):
    """Runs the attack command. Returns its seconds by phase and its peak memory in GB."""
    with tempfile.TemporaryDirectory() as output_directory:
        settings = BASE_SETTINGS | settings | {"output_dir": output_directory}
        overrides = (f"--config.{field}={value}" for field, value in settings.items())
        _, memory, _ = run_module("nerfool_jax.attack", "--config", *flags, *overrides)
        seconds = json.loads(Path(output_directory, "metrics.json").read_text())["seconds"]
    seconds["total"] -= seconds.pop("compile")
    return seconds, memory


def main(*flags):
    measure_attack(flags, {})
    seconds, memory = measure_attack(flags, {})
    print(*(f"{phase} {value:.1f} s," for phase, value in seconds.items()), f"{memory:.2f} GB")
    for name, value in TENFOLD_SETTINGS.items():
        if name in ("scene.size", "attack.rays"):
            measure_attack(flags, {name: value, "attack.steps": 1})
        scaled_seconds, scaled_memory = measure_attack(flags, {name: value})
        ratios = (f"{phase} {scaled_seconds[phase] / seconds[phase]:.1f}x," for phase in seconds)
        print(f"{name}:", *ratios, f"{scaled_memory:.2f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
