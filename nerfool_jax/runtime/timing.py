"""Times the phases of a run, with JAX's tracing and compilation time reported separately."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax


class Stopwatch:
    """A context manager that accumulates wall-clock seconds for each of the named `phases`."""

    def __init__(self, *phases: str) -> None:
        self._phase_seconds = dict.fromkeys(phases, 0.0)
        self._compile_spans: list[tuple[float, float]] = []  # Disjoint and sorted.
        self._lap_start_time = time.perf_counter()
        self._thread_id = threading.get_ident()  # Compilation in other threads is not counted.

    def __enter__(self) -> Stopwatch:
        jax.monitoring.register_event_time_span_listener(self._record_span)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_time_span_listener(self._record_span)

    @contextlib.contextmanager
    def time_phase(self, name: str) -> Iterator[None]:
        """Times a block as phase `name`. JAX is asynchronous: block on the results inside it."""
        start_time = time.perf_counter() - self._sum_compile_seconds()
        yield
        self._phase_seconds[name] += time.perf_counter() - self._sum_compile_seconds() - start_time

    def finish_lap(self) -> dict[str, float]:
        """Returns the seconds of "compile", each phase and "total" since the last lap; resets."""
        now = time.perf_counter()
        seconds = {
            "compile": self._sum_compile_seconds(),
            **self._phase_seconds,
            "total": now - self._lap_start_time,
        }
        self._phase_seconds, self._compile_spans, self._lap_start_time = (
            dict.fromkeys(self._phase_seconds, 0.0),
            [],
            now,
        )
        return seconds

    def _sum_compile_seconds(self) -> float:
        return sum((end - start for start, end in self._compile_spans), 0.0)

    def _record_span(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/") and threading.get_ident() == self._thread_id:
            # A function's tracing span is reported after its callees' spans, and contains them.
            while self._compile_spans and self._compile_spans[-1][0] >= start_time:
                self._compile_spans.pop()
            self._compile_spans.append((start_time, end_time))
