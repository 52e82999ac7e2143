"""Argument types that several commands share."""

import argparse
from pathlib import Path

from nerfool_jax.errors import UserError
from nerfool_jax.storage.paths import parse_local_path


def expand_path(text: str) -> Path:
    """Expands `~`, which a shell leaves unexpanded in `--flag=~/path`."""
    try:
        return parse_local_path(text, "the path")
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None
