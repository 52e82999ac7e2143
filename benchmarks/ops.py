"""Measures each CPU op's speedup, by timing a task with that op reverted to `xla`.

    python -m benchmarks.ops render llff_ibrnet --config.scene.path=fern --config.scene.targets=8

The task is `encode`, `render` or `gradient` (of a render).
Ops are timed inside the model, since most of their speedup depends on XLA's fusions.
"""

import statistics
import sys
from unittest import mock

import jax
import numpy as np

import nerfool_jax as nj
from benchmarks.cases import load_config_from_flags
from benchmarks.timing import time_call
from nerfool_jax import ops
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.ops.dispatch import Op
from nerfool_jax.runtime.profile import get_profile
from nerfool_jax.runtime.sharding import make_mesh, map_replicated, replicate

REPEAT_COUNT = 7
CHUNK_COUNT = 16


def make_task(task, config):
    """Returns a function and its arguments. Every device runs all of it, to load every core."""
    inputs, (target,) = load_inputs(config), config.scene.targets
    model, sources = inputs.model, inputs.scene.views(inputs.sources[target])
    if task == "encode":
        return lambda model, sources: nj.encode(model, sources).features, (model, sources)
    camera = inputs.scene.camera(target)
    ray_count = CHUNK_COUNT * get_profile().get_chunk_size(model.ray_cost(sources))
    pixels = np.asarray(camera.pixels()).reshape(-1, 2)[:ray_count]

    def sum_render(encoding, model, camera, pixels):
        return nj.render_view(model, encoding, camera, pixels).rgb.sum()

    arguments = nj.encode(model, sources), model, camera, pixels
    return sum_render if task == "render" else jax.grad(sum_render), arguments


def main(task, *flags):
    nj.configure()
    function, arguments = make_task(task, load_config_from_flags(list(flags)))
    mesh = make_mesh(jax.local_device_count())
    arguments = replicate(arguments, mesh)

    options = dict(get_profile().compiler_options)

    def lower_task():
        jax.clear_caches()
        return jax.jit(map_replicated(function, mesh)).lower(*arguments)

    def time_program(executable):
        return time_call(lambda: jax.block_until_ready(executable(*arguments)))

    baseline = lower_task()
    baseline_text, baseline = baseline.as_text(), baseline.compile(options)
    for name, op in vars(ops).items():
        if not (isinstance(op, Op) and "cpu" in op.implementations):
            continue
        with mock.patch.dict(op.implementations, cpu=op.definition):
            reverted = lower_task()
        if reverted.as_text() != baseline_text:
            executable = reverted.compile(options)
            ratios = [
                time_program(executable) / time_program(baseline) for _ in range(REPEAT_COUNT)
            ]
            print(f"{name}: {statistics.median(ratios):.2f} times as long", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
