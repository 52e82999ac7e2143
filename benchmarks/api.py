"""Times one task through the Python API: python -m benchmarks.api TASK CONFIG [OVERRIDES]"""

import contextlib
import json
import sys
import tempfile
import time
from dataclasses import replace

import jax
import numpy as np

import nerfool_jax as nj
from benchmarks.accelerator.kernels import profile_kernels
from benchmarks.cases import RENDERING_TASKS, TRAINING_TASKS, load_config_from_flags
from benchmarks.timing import (
    IS_WORKER,
    TIME_BUDGET_SECONDS,
    extrapolate_render_seconds,
    measure_median_seconds,
    time_call,
    wait_for_turn,
)
from nerfool_jax.builders.attack import can_reuse_clean_render, make_attack_arguments
from nerfool_jax.builders.attack_assets import load_attack_assets
from nerfool_jax.builders.evaluator import make_victim
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.config import replace_fields
from nerfool_jax.runtime.backend import is_cpu_backend
from nerfool_jax.runtime.timing import Stopwatch


def time_render(config):
    inputs, (target,) = load_inputs(config), config.scene.targets
    model, camera = inputs.model, inputs.scene.camera(target)
    sources = inputs.scene.views(inputs.sources[target])
    # Shuffled rows, so that any first part represents the whole image's early ray termination.
    pixels = np.random.default_rng(0).permutation(np.asarray(camera.pixels())).reshape(-1, 2)
    encoding = nj.encode(model, sources)

    def render(count):
        return nj.render_view(model, encoding, camera, pixels[:count])

    render(1)
    wait_for_turn()
    encode = measure_median_seconds(
        lambda: jax.block_until_ready(nj.encode(model, sources)), TIME_BUDGET_SECONDS / 6
    )
    if is_cpu_backend():
        return {
            "seconds": encode + extrapolate_render_seconds(render, len(pixels)),
            "encode": encode,
        }
    seconds = encode + measure_median_seconds(lambda: render(len(pixels)))
    kernels = profile_kernels(lambda: render(len(pixels) // 8))
    return {"seconds": seconds, "encode": encode, "kernels": kernels}


def time_attack(config):
    """Times one step, and all the config's steps with the encoding after them."""
    inputs, (target,) = load_inputs(config), config.scene.targets
    victim = make_victim(config, inputs, inputs.sources[target])
    assets, sources = load_attack_assets(config, inputs), victim.sources
    arguments = make_attack_arguments(config, inputs, assets, target, victim)
    recipe = arguments.pop("recipe")
    jax.block_until_ready(victim.undefended_encoding)
    if can_reuse_clean_render(config):  # A step takes as long with any image in that role.
        image = inputs.scene.image(target)
        clean_render = nj.Rendering(image, image[..., 0])
        arguments["target"] = arguments["target"].replace(clean_render=clean_render)

    def attack(steps):
        end_times = {}
        with Stopwatch() as stopwatch:
            jax.block_until_ready(nj.run_attack(
                inputs.model, sources, key=jax.random.key(0), recipe=replace(recipe, steps=steps),
                progress=lambda done, _: end_times.setdefault(done, time.perf_counter()),
                **arguments,
            ))  # fmt: skip
            lap = stopwatch.finish_lap()
        step = (end_times[steps] - end_times[1]) / (steps - 1)
        whole = lap["total"] - lap["compile"] + (recipe.steps - steps) * step
        return {"seconds": step, "whole": whole}

    step_seconds = attack(2)["seconds"]
    wait_for_turn()
    encode = time_call(lambda: jax.block_until_ready(nj.encode(inputs.model, sources)))
    if is_cpu_backend():  # Enough steps to dilute what each call costs, as in a whole attack.
        step_count = 1 + int(np.clip(4 * TIME_BUDGET_SECONDS / step_seconds, 2, recipe.steps - 1))
        return attack(step_count) | {"encode": encode}
    return attack(recipe.steps) | {"encode": encode, "kernels": profile_kernels(lambda: attack(8))}


class _StepTimes(nj.Listener):
    """Ends the run once enough steps are timed. The first includes compilation."""

    def __init__(self):
        self.times = []

    def overall(self, text, done, total):
        if done == 1:
            wait_for_turn()
        if done > (0 if is_cpu_backend() else 2):  # An accelerator has one step queued.
            self.times.append(time.perf_counter())
        if len(self.times) > 2 and self.times[-1] - self.times[0] > TIME_BUDGET_SECONDS:
            raise TimeoutError


def time_training(config):
    """Times a training step, including the data loader."""
    steps = _StepTimes()
    with tempfile.TemporaryDirectory() as directory, contextlib.suppress(TimeoutError):
        nj.run_training(replace_fields(config, {"output_dir": directory}), listener=steps)
    return {"seconds": float(np.median(np.diff(steps.times)))}


def measure_peak_flops():
    """The rate of a large matrix product on all devices, from which FLOP limits follow."""
    side = 2048 if is_cpu_backend() else 8192
    x = np.random.default_rng(0).normal(size=(jax.local_device_count(), side, side))
    square = jax.pmap(lambda x: x @ x)
    x = jax.pmap(lambda x: x)(x.astype(np.float32))
    seconds = min(time_call(lambda: square(x).block_until_ready()) for _ in range(10))
    return 2 * len(x) * side**3 / seconds


def describe_device():
    return {"platform": jax.default_backend(), "kind": jax.local_devices()[0].device_kind}


def measure(task, config):
    function = (
        time_render
        if task in RENDERING_TASKS
        else time_training
        if task in TRAINING_TASKS
        else time_attack
    )
    with Stopwatch() as stopwatch:
        result = function(config) | {"compile": stopwatch.finish_lap()["compile"]}
    if statistics := jax.local_devices()[0].memory_stats():
        result["memory"] = statistics["peak_bytes_in_use"] / 1e9
    # Recorded with each figure, since a shared machine's speed drifts.
    return (
        result | {"jax": jax.__version__} | ({} if IS_WORKER else {"flops": measure_peak_flops()})
    )


if __name__ == "__main__":
    nj.configure()
    task, *flags = sys.argv[1:]
    print(
        json.dumps(
            describe_device() if task == "device" else measure(task, load_config_from_flags(flags))
        )
    )
