"""Shared command-line arguments: a model, a reference checkout and config overrides."""

import argparse
from pathlib import Path

from benchmarks.cases import load_config_from_flags


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the positional arguments `model` and `checkout`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("model", choices=["ibrnet", "gnt", "mvsnerf"])
    parser.add_argument(
        "checkout", type=Path, help="checkout of apchenstu/mvsnerf or GATECH-EIC/NeRFool"
    )
    return parser


def parse_arguments(parser: argparse.ArgumentParser, variant: str = ""):
    """Returns the parsed arguments and the model's LLFF config in `variant`, such as ":quick".

    Unknown arguments are config overrides. `arguments.flags` is the config name and the overrides.
    """
    arguments, overrides = parser.parse_known_args()
    arguments.flags = [f"llff_{arguments.model}{variant}", "--config.metrics=('psnr',)", *overrides]
    config = load_config_from_flags(arguments.flags)
    if len(config.scene.targets) != 1:
        parser.error(f"--config.scene.targets must be one test view, not {config.scene.targets}")
    return arguments, config
