"""The argument parser and its help texts."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from nerfool_jax.cli.arguments import expand_path
from nerfool_jax.cli.errors import exit_with_error
from nerfool_jax.cli.reconstruct import add_reconstruct_parser
from nerfool_jax.cli.studies import add_study_parsers
from nerfool_jax.config import list_shipped_configs
from nerfool_jax.config.flags import describe_fields

COMMANDS = {
    "attack": "Perturb each target view's source views, and measure the loss in rendering quality.",
    "render": "Render each target view from clean source views. Takes any attack config.",
    "audit": "Find the worst case over attacks and budgets, and check for gradient masking.",
    "video": "Attack, then render a camera orbit, clean next to attacked. Takes any attack config.",
    "protect": "Write a copy of a capture in which every image is perturbed, ready to publish.",
    "train": "Pretrain or fine-tune a model, with optional adversarial and multi-host training.",
    "pack": "Decode and resize the collections of train.data once, so that training need not.",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        exit_with_error(f"{message}. See --help.")


def make_parser() -> argparse.ArgumentParser:
    """Returns the parser of all commands. `--config.FIELD` flags are left to `load_config`."""
    parser = _Parser("nerfool", description="Adversarial attacks on generalizable NeRFs.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, description in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=description,
            description=description,
            epilog=f"config fields and their defaults:\n{describe_fields()}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.add_argument(
            "--config",
            required=True,
            metavar="FILE[:VARIANT]",
            help=f"a Python file with get_config(), or one of: {', '.join(list_shipped_configs())}",
        )
        command.add_argument(
            "--overwrite", action="store_true", help="replace the results in output_dir"
        )
        if name == "pack":
            command.add_argument(
                "--output-dir", required=True, help="directory or storage URL for the collections"
            )
        if name == "train":
            command.add_argument(
                "--dry-run",
                action="store_true",
                help="print the devices, batch size, learning rates and memory, and write nothing",
            )
            group = command.add_argument_group("multi-host training (run the command on each host)")
            group.add_argument(
                "--cluster",
                action="store_true",
                help="detect the hosts of a TPU pod, Slurm or MPI job",
            )
            group.add_argument(
                "--coordinator", metavar="ADDRESS:PORT", help="address of host 0, without --cluster"
            )
            group.add_argument("--hosts", type=int, help="number of hosts")
            group.add_argument("--host", type=int, help="index of this host, from 0")
    _add_reproduce_parser(commands)
    add_study_parsers(commands)
    add_reconstruct_parser(commands)
    _add_inspect_parser(commands)
    return parser


def _add_reproduce_parser(commands: Any) -> None:
    description = (
        "Reproduce the paper's tables, with the measured values next to the published ones."
    )
    command = commands.add_parser(
        "reproduce",
        help=description,
        description=description,
        epilog="Flags of the form --config.FIELD=VALUE apply to every run.",
        allow_abbrev=False,
    )
    add_flag = command.add_argument
    list_options = {"nargs": "+", "action": "extend", "default": []}
    add_flag(
        "--tables",
        type=int,
        metavar="N",
        help="table numbers from 1 to 8 (default: all)",
        **list_options,
    )
    add_flag(
        "--scenes", metavar="NAME", help="scene names, such as fern (default: all)", **list_options
    )
    add_flag(
        "--models",
        metavar="NAME",
        help="model names, as in the config names (default: all)",
        **list_options,
    )
    add_flag(
        "--scale", type=float, default=1.0, help="resolution relative to the paper's (default: 1)"
    )
    variants = "paper", "default", "quick", "strong"
    add_flag(
        "--variant", choices=variants, default="paper", help="config variant (default: %(default)s)"
    )
    add_flag(
        "--data",
        type=expand_path,
        help="dataset directory with llff/fern etc., instead of downloads",
    )
    add_flag(
        "--weights",
        type=_parse_model_weights,
        metavar="MODEL=PATH",
        help="weights to use instead of the released ones",
        **list_options,
    )
    add_flag(
        "--configs",
        type=expand_path,
        help="directory of configs that override the shipped configs of the same name",
    )
    add_flag(
        "--output-dir",
        type=expand_path,
        default=Path("results/paper"),
        help="output directory (default: %(default)s)",
    )
    add_flag("--plan", action="store_true", help="list the runs without executing them")


def _parse_model_weights(text: str) -> tuple[str, str]:
    model, _, path = text.partition("=")
    if not path:
        raise argparse.ArgumentTypeError(f"{text} is not MODEL=PATH")
    return model, path


def _add_inspect_parser(commands: Any) -> None:
    description = "Summarize a scene, plot its cameras, and check the poses against the images."
    command = commands.add_parser(
        "inspect", help=description, description=description, allow_abbrev=False
    )
    command.add_argument("scene", help="scene directory or published name, as in scene.path")
    command.add_argument("--format", default="", help="scene format, as in scene.format")
    command.add_argument(
        "--depth-range",
        nargs=2,
        type=float,
        default=(),
        metavar=("NEAR", "FAR"),
        help="depth bounds, as in scene.depth_range",
    )
    command.add_argument(
        "--picture",
        type=expand_path,
        help="new PNG file for the camera plot (default: under results/)",
    )
