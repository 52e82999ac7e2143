"""Compiles the main programs for an H100 without one, and estimates their memory traffic.

It needs the extra [cuda]. The networks have the paper's sizes and no weights.
"""

import math
import os
import time
from functools import partial
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import nerfool_jax as nj
from benchmarks.accelerator.hlo import count_traffic
from benchmarks.accelerator.report import format_table
from benchmarks.cases import CASES
from nerfool_jax.attacks.pgd import run_pgd
from nerfool_jax.attacks.problem import Problem
from nerfool_jax.config import PAPER_ATTACK
from nerfool_jax.runtime.profile import GIB, make_gpu_profile, use_profile

FUSED_TASK = "rays of an image, gpu_fused"
JAX_MEMORY_FRACTION = 0.75  # What JAX allocates of a GPU by default.
H100 = """gpu_device_info {
  name: "NVIDIA H100 80GB HBM3" core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.30.0" }
platform_name: "CUDA" dnn_version_info { major: 9 minor: 30 }
device_description_str: "NVIDIA H100 80GB HBM3" """


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def attend_stand_in(query, key, value, scale):
    """Reads and writes what cuDNN's attention does, which compiles only with a GPU."""
    barrier = jax.lax.optimization_barrier
    query, key, value = barrier((query, key, value))
    return barrier(query * key + value)


def _attend_forward(*inputs):
    output = attend_stand_in(*inputs)
    return output, (*inputs[:3], output)


def _attend_backward(_, residuals, gradient):
    *inputs, output, gradient = jax.lax.optimization_barrier((*residuals, gradient))
    return jax.lax.optimization_barrier(tuple(x * output + gradient for x in inputs))


attend_stand_in.defvjp(_attend_forward, _attend_backward)


def compile_for_h100(function, *arguments, profile):
    """Returns the executable of `function`, for arguments of which only the shapes are read."""
    topology = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1")
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices, "device"), jax.P())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(lambda *arguments: arguments, *arguments),
    )
    with (
        use_profile(profile),
        mock.patch("nerfool_jax.ops.gpu.attention.attend_fused", attend_stand_in),
    ):
        lowered = jax.jit(function).lower(*shapes)
    return lowered.compile(dict(profile.compiler_options) | {"xla_gpu_autotune_level": 0})


def list_programs(name, profile):
    """Returns {task: (calls per image or step, function, *arguments)} at the paper's size."""
    case, key = CASES[f"{name}-paper"], jax.random.key(0)
    model = jax.eval_shape(partial(nj.new_model, name), key)
    pairs = np.ones((case.sources, 2), np.float32)
    cameras = nj.Camera(pairs, pairs, np.ones((case.sources, 4, 4), np.float32), pairs, case.size)
    sources = nj.Views(np.zeros((case.sources, *case.size, 3), np.float32), cameras)
    with nj.use_ops("xla"):
        encoding = jax.eval_shape(nj.encode, model, sources)
    chunk = np.zeros((profile.get_chunk_size(model.ray_cost(sources)), 2), np.float32)
    chunk_count = math.ceil(math.prod(case.size) / len(chunk))

    def take_step(model, sources, target, recipe):
        """The step count is an argument, so the loop counts once."""
        problem = Problem((model,), sources, nj.LInfinity(), nj.ColorError(), target)
        return run_pgd(None, problem, recipe, key)

    target = nj.OneView(cameras[0], 0.0, nj.Rendering(sources.images[0], sources.images[0, ..., 0]))
    return {
        "encoding": (1, lambda *inputs: nj.encode(*inputs).features, model, sources),
        "rays of an image": (chunk_count, nj.render_view, model, encoding, cameras[0], chunk),
        "attack step": (1, take_step, model, sources, target, nj.Recipe(rays=PAPER_ATTACK.rays)),
    }


def main(*names, memory_gigabytes):
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")
    profile = make_gpu_profile(int(JAX_MEMORY_FRACTION * memory_gigabytes * GIB), 9.0)
    header = "Traffic, GB", "Kernels", "Working memory, GB", "Compiling, CPU seconds"
    rows = []
    for name in names:
        programs = list_programs(name, profile)
        programs[FUSED_TASK] = programs["rays of an image"]
        for task, (call_count, *program) in programs.items():
            start = time.process_time()
            with nj.use_ops("gpu_fused" if task == FUSED_TASK else "gpu"):
                executable = compile_for_h100(*program, profile=profile)
            seconds = time.process_time() - start
            launches, traffic = count_traffic(executable.as_text())
            rows.append([
                f"{name}, {task}",
                f"{call_count * traffic.total() / 1e9:,.1f}",
                f"{call_count * launches.total():,}",
                f"{executable.memory_analysis().temp_size_in_bytes / 1e9:.1f}",
                f"{seconds:.0f}",
            ])  # fmt: skip
    print(format_table([f"Estimated for an H100 with {memory_gigabytes} GB", *header], rows))
