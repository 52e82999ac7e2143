"""Compiles the long-running programs: with the backend's options, and in other threads."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from nerfool_jax.runtime.profile import get_profile

WAIT_EVENT = "/jax/core/compile/background_wait"  # Beside JAX's own, for whoever times compiling.


class Program:
    """`jax.jit` with the compiler options of the profile, which is unknown at import time.

    JAX accepts options only on the outermost `jit`, so a program cannot be transformed.
    """

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        self._make_jitted = functools.cache(
            lambda options: jax.jit(function, compiler_options=dict(options), **jit_options)
        )

    @property
    def jitted(self) -> Any:
        return self._make_jitted(get_profile().compiler_options)

    def __call__(self, *arguments: Any) -> Any:
        return self.jitted(*arguments)


@contextlib.contextmanager
def compile_in_background(programs: Iterable[jax.stages.Lowered]) -> Iterator[None]:
    """Compiles `programs` during the block, so that calling them afterwards compiles nothing.

    Given a generator, each program compiles while the next is traced.
    """
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(program.compile) for program in programs]
        yield
        start_time = time.time()
        for future in futures:
            future.result()
        jax.monitoring.record_event_time_span(WAIT_EVENT, start_time, time.time())
