"""Simulated full and read-only disks. They also work as root, which ignores permissions."""

import contextlib
import errno
import os
import resource
import sys

import jax
import pytest

MIN_COMPILE_TIME_OPTION = "jax_persistent_cache_min_compile_time_secs"


@contextlib.contextmanager
def full_disk(max_file_bytes):
    """Makes writes beyond `max_file_bytes` of a file fail.

    RLIMIT_FSIZE applies to the whole process, so the bytecode and compilation caches are disabled.
    """
    limits, min_compile_seconds = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        jax.config.values[MIN_COMPILE_TIME_OPTION],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)
        jax.config.update(MIN_COMPILE_TIME_OPTION, 1e9)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            jax.config.update(MIN_COMPILE_TIME_OPTION, min_compile_seconds)


@contextlib.contextmanager
def read_only_disk():
    """Makes `os.mkdir` fail with EACCES. Every atomic write first creates a staging directory."""

    def raise_permission_error(path, *_):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(path))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "mkdir", raise_permission_error)
        yield


def snapshot_directory(directory):
    """Returns the bytes of each file under `directory` by path, and False for subdirectories."""
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}
