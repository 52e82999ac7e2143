"""Lowers or compiles a config's train step for hardware that is absent, and counts its collectives.

    python -m benchmarks.cluster {tpu,h100,cpu} DEVICE_COUNT CONFIG [OVERRIDES]

`tpu` only lowers. `h100` needs the extra [cuda]. Each device gets one example.
"""

import contextlib
import os
import re
import sys
from dataclasses import dataclass
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import nerfool_jax as nj
from benchmarks.accelerator.traffic import H100, JAX_MEMORY_FRACTION, attend_stand_in
from benchmarks.cases import load_config_from_flags
from nerfool_jax.builders.training import make_adversary
from nerfool_jax.runtime import profile
from nerfool_jax.runtime.sharding import RAY_AXES
from nerfool_jax.training.device_layout import BATCH_AXIS, DeviceLayout
from nerfool_jax.training.example_sampler import ExampleSampler
from nerfool_jax.training.optimizer import LearningRateSchedule, ParameterFlattener, TrainState
from nerfool_jax.training.train_step import TrainStep

COLLECTIVE = re.compile(
    r"= (.+?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


@dataclass(frozen=True)
class AbstractLayout(DeviceLayout):
    """The multi-host layout, over `devices` that hold only shapes."""

    devices: tuple = ()
    _uses_pmap = False

    @property
    def _mesh(self):
        return jax.sharding.Mesh(np.reshape(self.devices, (-1, 1, 1)), (BATCH_AXIS, *RAY_AXES))

    def put_on_devices(self, tree):
        sharding = jax.NamedSharding(self._mesh, jax.P(self._mesh.axis_names))
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, jax.typeof(x[0]).dtype, sharding=sharding), tree
        )


def trace_train_step(config, devices):
    """Returns the traced step for a network without weights, and its parameter count."""
    train, count = config.train, len(devices)
    with profile.use_profile(None):
        model = jax.eval_shape(
            lambda: nj.new_model(
                config.model.network, jax.random.key(0), **dict(config.model.options)
            )
        )
    model = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), model)
    state = TrainState.create(ParameterFlattener(model.params).flatten(model.params, np))
    layout = AbstractLayout(count, (count, 1, 1), devices=tuple(devices))
    schedule = LearningRateSchedule.from_config(train)
    step = TrainStep(model, state, layout, schedule, seed=0, adversary=make_adversary(config))
    view_count = config.scene.num_sources * 2
    scene = nj.Scene.from_arrays(
        np.zeros((view_count, *train.crop, 3), np.uint8), [np.eye(4)] * view_count, 1, (1, 2)
    )
    sampler = ExampleSampler(train.crop, train.rays, config.scene.num_sources, 2, flip=False)
    example = sampler.sample_example(scene, np.random.default_rng(0))
    batch = jax.tree.map(lambda x: np.broadcast_to(x, (count, *x.shape)), example)
    arguments = step._make_arguments(0, np.arange(count), batch, False)
    return step._mapped_step.trace(*arguments), len(state.weights)


def list_collectives(hlo_text):
    """Returns (opcode, the element count of each result) per collective. An asynchronous
    one lists its operand too.
    """
    return [
        (opcode, [int(size or 1) for size in re.findall(r"\w+\[(\d*)\]", shapes)])
        for shapes, opcode in COLLECTIVE.findall(hlo_text)
    ]


def main(target, device_count, *flags):
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(device_count))
    devices, attention = jax.devices(), contextlib.nullcontext()
    target_profile = profile.make_tpu_profile() if target == "tpu" else profile.get_profile()
    options = dict(target_profile.compiler_options)
    if target == "h100":
        shape = f"1x1x{device_count}"
        devices = topologies.get_topology_desc(
            shape, "cuda", target_config=H100, topology=shape
        ).devices
        target_profile = profile.make_gpu_profile(int(JAX_MEMORY_FRACTION * 80 * profile.GIB), 9.0)
        options = dict(target_profile.compiler_options) | {"xla_gpu_autotune_level": 0}
        attention = mock.patch("nerfool_jax.ops.gpu.attention.attend_fused", attend_stand_in)
    with profile.use_profile(target_profile), attention:
        traced, parameter_count = trace_train_step(load_config_from_flags(list(flags)), devices)
        lowered = traced.lower(lowering_platforms=("tpu",) if target == "tpu" else None)
    if target == "tpu":
        text = lowered.as_text("hlo")
    else:
        compiled = lowered.compile(options)
        text = compiled.as_text()
        print(f"Working memory: {compiled.memory_analysis().temp_size_in_bytes / 1e9:.2f} GB")
    print(f"Parameters: {parameter_count}. Collectives and their sizes: {list_collectives(text)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
