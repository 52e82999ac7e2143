"""Process-wide JAX settings."""

import ctypes
import os
import platform

import jax

from nerfool_jax.storage.atomic_write import get_cache_directory

MAX_CPU_DEVICES = 16  # Each holds a copy of the weights and of the feature maps.


def configure() -> None:
    """Turns on the compilation cache and makes each CPU core a device. Call it before using JAX.

    Cores that each render their own rays are about 1.4 times faster than cores that share every
    small operation. Settings that the user has already made are kept.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    is_set_by_flag = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    core_count = os.process_cpu_count() or 1
    if jax.config.values["jax_num_cpu_devices"] < 0 and not is_set_by_flag:
        jax.config.update("jax_num_cpu_devices", min(core_count, MAX_CPU_DEVICES))


def is_cpu_backend() -> bool:
    return jax.default_backend() == "cpu"


def release_freed_memory() -> None:
    """Returns freed heap pages to the OS. Under glibc, compiling leaves almost 1 GB resident."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
