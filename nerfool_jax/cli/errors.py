"""Converts expected failures into a short message and an exit status, without a traceback."""

import contextlib
import sys
from collections.abc import Iterator
from typing import NoReturn

from nerfool_jax.errors import UserError
from nerfool_jax.storage.atomic_write import DISK_FULL_ERRNOS

DEFAULT_MEMORY_REMEDY = "Raise scene.factor, or lower scene.num_sources or attack.rays."
MEMORY_REMEDIES = {
    "train": "Lower train.batch, train.crop, train.rays or scene.num_sources.",
    "reproduce": "Lower --scale.",
}


@contextlib.contextmanager
def handle_user_errors(command: str = "") -> Iterator[None]:
    """Exits with status 2 on invalid input, I/O errors or out of memory, and 130 on Ctrl-C.

    `command` selects the remedy that is suggested when memory runs out.
    """
    try:
        yield
    except UserError as error:
        exit_with_error(str(error))
    except OSError as error:  # A full disk, a missing permission, or a file in a directory's path.
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if error.errno in DISK_FULL_ERRNOS:
            exit_with_error(f"{cause}. Saved results are kept; free some space, then rerun.")
        exit_with_error(f"{cause}. Check the path and its permissions, then run again.")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        exit_with_error(f"Out of memory. {MEMORY_REMEDIES.get(command, DEFAULT_MEMORY_REMEDY)}")
    except KeyboardInterrupt:
        print("Interrupted. Completed work is saved; run again to resume.", file=sys.stderr)
        sys.exit(130)


def exit_with_error(message: str) -> NoReturn:
    """Prints `message` to standard error and exits with status 2."""
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
