"""Times one task in the PyTorch reference, and prints the result as JSON.

python -m benchmarks.peer MODEL CHECKOUT TASK CONFIG [OVERRIDES]
"""

import json
import statistics
import sys
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.cases import TRAINING_TASKS, load_config_from_flags
from benchmarks.reference import load_reference
from benchmarks.timing import (
    TIME_BUDGET_SECONDS,
    extrapolate_render_seconds,
    measure_median_seconds,
    time_call,
    wait_for_turn,
)
from nerfool_jax.config import PAPER_ATTACK

ON_GPU = torch.cuda.is_available()
CHUNK_SIZES = [2**exponent for exponent in (range(11, 17) if ON_GPU else range(3, 11))]


@torch.no_grad()
def time_render(reference):
    """Times an image at the fastest chunk size, and counts its matmul and convolution FLOPs."""
    images, rays = reference.images, reference.get_rays(1).flatten(0, 1)
    with FlopCounterMode(display=False) as encoder_counter:
        features = reference.encode(images)
    with FlopCounterMode(display=False) as ray_counter:
        reference.render(images, features, rays[None, :8], 8)

    def encode_images():
        reference.encode(images)
        if ON_GPU:
            torch.cuda.synchronize()

    def render_rays(ray_count, chunk_size):
        return reference.render(images, features, rays[None, :ray_count], chunk_size)

    def time_per_ray(chunk_size):
        ray_count = min(max(chunk_size, 64), len(rays))
        try:
            return (
                min(time_call(lambda: render_rays(ray_count, chunk_size)) for _ in range(2))
                / ray_count
            )
        except torch.OutOfMemoryError:
            return float("inf")

    chunk_size = min(CHUNK_SIZES, key=time_per_ray)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    seconds = (
        measure_median_seconds(encode_images, TIME_BUDGET_SECONDS / 6)
        if ON_GPU
        else time_call(encode_images)
    )
    return {
        "seconds": seconds
        + extrapolate_render_seconds(
            lambda ray_count: render_rays(ray_count, chunk_size), len(rays)
        ),
        "chunk": chunk_size,
        "encoder_flops": encoder_counter.get_total_flops(),
        "ray_flops": ray_counter.get_total_flops() / 8,
    }


def attack_and_render(reference, stride):
    """Runs the paper's attack. Returns its seconds and its render of every `stride`-th pixel."""
    step = reference.make_attack_step(PAPER_ATTACK.rays)
    seconds = statistics.median(time_call(step) for _ in range(PAPER_ATTACK.steps))
    with torch.no_grad():
        features = reference.encode(reference.images + reference.delta[0])
        rgb, _ = reference.render(reference.images, features, reference.get_rays(stride), 256)
    return {"seconds": PAPER_ATTACK.steps * seconds, "rgb": rgb.tolist()}


def measure_task(model, checkout, task, config):
    """Returns the seconds of `task` and, on a GPU, the peak memory in GB."""
    reference = load_reference(model, checkout, config)
    wait_for_turn()
    if task == "render":
        result = time_render(reference)
    elif task == "damage":
        result = attack_and_render(reference, config.stride)
    elif task in TRAINING_TASKS:
        step = reference.make_training_step(config.train.rays, adversarial=task == "adversarial")
        result = {"seconds": measure_median_seconds(step)}
    else:
        result = {"seconds": measure_median_seconds(reference.make_attack_step(config.attack.rays))}
    return result | ({"memory": torch.cuda.max_memory_allocated() / 1e9} if ON_GPU else {})


if __name__ == "__main__":
    model, checkout, task, *flags = sys.argv[1:]
    print(json.dumps(measure_task(model, Path(checkout), task, load_config_from_flags(flags))))
