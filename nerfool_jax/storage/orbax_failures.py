"""Cleans up after a failed Orbax save, and hides the tracebacks that its threads print.

Orbax raises on the first failed write and closes its event loop while TensorStore still has writes
pending. Those writes recreate deleted directories and each report the failure again.
"""

import contextlib
import functools
import logging
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import logging as absl_logging

# TensorStore has no call that waits for abandoned writes, so they are detected by polling.
POLL_INTERVAL_SECONDS = 0.5
MAX_POLL_COUNT = 20
# asyncio's report of an Orbax task or a TensorStore future that nobody awaited.
ABANDONED_WRITE = re.compile(r"os_error_code=|orbax.checkpoint")


@contextlib.contextmanager
def contain_failed_save(temporary_directory: Path) -> Iterator[None]:
    """Wraps an Orbax save into `temporary_directory`, which is deleted if the save raises."""
    _hide_abandoned_writes()
    logger = absl_logging.get_absl_logger()
    logger.addFilter(_is_below_error_level)
    try:
        yield
    except Exception:
        _remove_after_pending_writes(temporary_directory)
        raise
    finally:
        logger.removeFilter(_is_below_error_level)


def _remove_after_pending_writes(directory: Path) -> None:
    for _ in range(MAX_POLL_COUNT):
        shutil.rmtree(directory, ignore_errors=True)
        time.sleep(POLL_INTERVAL_SECONDS)
        if not directory.exists():
            return


def _is_below_error_level(record: logging.LogRecord) -> bool:
    return record.levelno < logging.ERROR


@functools.cache
def _hide_abandoned_writes() -> None:
    """Stays in effect, since an abandoned write reports whenever it is garbage collected."""
    previous_hook = sys.unraisablehook

    def drop_closed_loop_error(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    sys.unraisablehook = drop_closed_loop_error
    logging.getLogger("asyncio").addFilter(
        lambda record: not ABANDONED_WRITE.search(record.getMessage())
    )
