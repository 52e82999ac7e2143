"""Every tuning parameter that depends on the hardware."""

import functools
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import psutil

GIB = 2**30
MIN_COMPUTE_CAPABILITY = 8.0  # Ampere: the first with bfloat16 and cuDNN's fused attention.

CompilerOptions = tuple[tuple[str, Any], ...]

YNNPACK_OPTION = "xla_cpu_experimental_ynn_fusion_type"
CPU_OPTIONS = (
    # By default XLA uses half of an AVX-512 register.
    ("xla_cpu_prefer_vector_width", 512),
    # Higher levels of LLVM take a third longer, and their code is no faster.
    ("xla_backend_optimization_level", 1),
    # YNNPACK's kernels enqueue helper tasks. With a device on every thread of the pool, those
    # accumulate until the program ends: 4 MB per ray of a gradient. It also renders more slowly.
    (YNNPACK_OPTION, ""),
)
GPU_OPTIONS = (
    # cuBLAS fuses the bias, ReLU and residual, which XLA's Triton matmuls do not, and it has no
    # kernels to compile.
    ("xla_gpu_enable_triton_gemm", False),
    # Calls cuDNN's prebuilt convolutions, rather than having it generate fused ones.
    ("xla_gpu_experimental_enable_conv_fusion", False),
    # Both of these make XLA copy large activations: out of merged matmuls, and out of a scan.
    ("xla_gpu_dot_merger_threshold_mb", 0),
    ("xla_gpu_enable_dynamic_slice_fusion", False),
    # Only host 0 writes the compilation cache. On a hit it would skip a compilation whose
    # autotuning the other hosts share with it, and they would wait forever.
    ("xla_gpu_shard_autotuning", False),
)


@dataclass(frozen=True)
class BackendProfile:
    """Chunk sizes are in rays of cost 1, which is about 0.5 MB of float32 activations per ray."""

    ops_name: str  # The implementation that `auto` selects.
    render_chunk_size: int
    gradient_chunk_size: int
    chunks_per_call: int  # Per device, between two progress reports of a render.
    slices_per_chunk: int  # For `ops.map_slices`.
    fragments_per_batch: int = 2**19  # For the Gaussian rasterizer.
    compiler_options: CompilerOptions = ()
    max_gradient_devices: int | None = None
    # How `gpu_fused` runs a kernel: on a Hopper GPU, in Pallas's simulator, or as plain XLA.
    kernel_mode: Literal["compiled", "interpreted", "emulated"] = "emulated"

    def get_chunk_size(self, ray_cost: float, *, gradient: bool = False) -> int:
        """Returns the number of rays that go through a network at once."""
        chunk_size = self.gradient_chunk_size if gradient else self.render_chunk_size
        return max(1, int(chunk_size / ray_cost))

    def remove_options(self, names: Collection[str]) -> BackendProfile:
        """Returns this profile without the compiler options `names`."""
        options = tuple(option for option in self.compiler_options if option[0] not in names)
        return replace(self, compiler_options=options)

    def enable_bfloat16_matmuls(self) -> BackendProfile:
        """Returns the profile for a short program in bfloat16, which a CPU runs in YNNPACK."""
        return self.remove_options({YNNPACK_OPTION})

    def limit_gradient_devices(self, device_count: int) -> int:
        """Returns how many of `device_count` local devices an attack or training may use."""
        return min(device_count, self.max_gradient_devices or device_count)


def make_cpu_profile(memory_bytes: int) -> BackendProfile:
    """A chunk fits the cache. CPU devices share `memory_bytes`, and a gradient needs 3 GiB each."""
    return BackendProfile(
        ops_name="cpu",
        render_chunk_size=8,
        gradient_chunk_size=8,
        chunks_per_call=64,
        slices_per_chunk=1,
        fragments_per_batch=2**12,
        compiler_options=CPU_OPTIONS,
        max_gradient_devices=max(2, memory_bytes // (3 * GIB)),
    )


def make_gpu_profile(memory_bytes: int, compute_capability: float) -> BackendProfile:
    """Chunks grow with `memory_bytes`, the allocator's limit, up to 20 GiB."""
    scale = 2 ** min(2, max(0, (memory_bytes // (5 * GIB)).bit_length() - 1))
    return BackendProfile(
        ops_name="gpu" if compute_capability >= MIN_COMPUTE_CAPABILITY else "xla",
        render_chunk_size=2048 * scale,
        gradient_chunk_size=512 * scale,
        chunks_per_call=1,
        slices_per_chunk=8 * scale,
        compiler_options=GPU_OPTIONS,
        kernel_mode="compiled" if int(compute_capability) == 9 else "emulated",
    )


def make_tpu_profile() -> BackendProfile:
    """A TPU pads the last axis to 128, so narrow activations take several times their size."""
    return BackendProfile(
        ops_name="xla",
        render_chunk_size=1024,
        gradient_chunk_size=256,
        chunks_per_call=4,
        slices_per_chunk=8,
    )


def get_compute_capability(device: Any) -> float:
    """Returns the CUDA compute capability of `device`, or 0 if it is not an NVIDIA GPU."""
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    return float(device.compute_capability) if is_cuda else 0.0


def make_device_profile(device: Any) -> BackendProfile:
    """Returns the profile of the JAX device `device`."""
    if device.platform == "cpu":
        return make_cpu_profile(psutil.virtual_memory().total)
    if device.platform == "tpu":
        return make_tpu_profile()
    memory_bytes = (device.memory_stats() or {}).get("bytes_limit", 0)
    return make_gpu_profile(memory_bytes, get_compute_capability(device))


@functools.cache
def _detect_profile() -> BackendProfile:
    """A program's options override XLA_FLAGS, so those that the user has set there are omitted."""
    user_options = re.findall(r"--(\w+)", os.environ.get("XLA_FLAGS", ""))
    return make_device_profile(jax.local_devices()[0]).remove_options(user_options)


# Part of `jit`'s cache key, so that a program can be compiled for hardware that is absent.
use_profile = jax.make_user_context(None)


def get_profile() -> BackendProfile:
    """Returns the profile of the enclosing `use_profile`, or that of the default backend."""
    return use_profile.value or _detect_profile()
