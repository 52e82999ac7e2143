"""Defers SIGINT and SIGTERM, so that a run can save a checkpoint before it stops."""

import signal
import threading
from typing import Any


class StopRequestedError(Exception):
    """Raised on all hosts at the same point of a run, after any of them has received a signal."""


class StopRequest:
    """A context manager within which SIGINT or SIGTERM sets `is_requested`.

    A SIGINT after that raises `KeyboardInterrupt`.
    """

    def __init__(self) -> None:
        self.is_requested = False
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> StopRequest:
        # Python allows signal handlers only in the main thread.
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[signal_number] = signal.signal(
                    signal_number, self._handle_signal
                )
        return self

    def __exit__(self, *_: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)

    def _handle_signal(self, signal_number: int, _: object) -> None:
        if self.is_requested and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.is_requested = True
