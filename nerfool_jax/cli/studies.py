"""The arguments and console output of `sweep` and `compare`."""

import argparse
import re
import shlex
from typing import Any

from nerfool_jax.cli.arguments import expand_path
from nerfool_jax.cli.display import ProgressBars, print_table
from nerfool_jax.config import replace_fields
from nerfool_jax.config.flags import describe_fields
from nerfool_jax.errors import UserError
from nerfool_jax.studies.grid import expand_grid, load_grid

GRID_EXAMPLES = """\
examples of --grid:
  --grid attack.epsilon=2,4,8 --grid seed=0,1,2
  --grid "scene.size=(96,128),(192,256)"
  --grid "scene.path=llff/fern,'my scenes/a,b'"
"""


def add_study_parsers(commands: Any) -> None:
    """Adds both commands to the subparsers `commands`."""
    description = "Attack at every point of a grid of config fields; write tables and a plot."
    sweep = commands.add_parser(
        "sweep",
        help=description,
        description=description,
        epilog=f"{GRID_EXAMPLES}\nconfig fields and their defaults:\n{describe_fields()}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    sweep.set_defaults(run=_run_sweep)
    sweep.add_argument("--config", required=True, metavar="FILE[:VARIANT]", help="an attack config")
    sweep.add_argument(
        "--grid",
        required=True,
        action="append",
        metavar="FIELD=A,B",
        help="a config field and its values; repeat the flag for more fields",
    )
    sweep.add_argument(
        "--output-dir", type=expand_path, help="output directory (default: the config's output_dir)"
    )
    sweep.add_argument(
        "--shard",
        type=_parse_shard,
        default=(0, 1),
        metavar="I/N",
        help="run every N-th attack, for a job array whose index I counts from 0 or from 1",
    )
    sweep.add_argument("--plan", action="store_true", help="list the grid points without running")

    description = "Write the tables and the plot of finished runs, by the fields that differ."
    compare = commands.add_parser(
        "compare", help=description, description=description, allow_abbrev=False
    )
    compare.set_defaults(run=_run_compare)
    compare.add_argument(
        "directories", nargs="+", metavar="DIR", help="a run, or any directory above runs"
    )
    compare.add_argument(
        "--output-dir", type=expand_path, help="output directory (default: under results/)"
    )
    for command in (sweep, compare):
        command.add_argument(
            "--x-field",
            default="",
            metavar="FIELD",
            help="field on the plot's x-axis (default: attack.epsilon or another numeric field)",
        )


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", text)
    if not match or int(match[1]) > int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r:.40} is not I/N with 0 <= I <= N, such as 0/4")
    return int(match[1]), int(match[2])


def _run_sweep(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config, grid = load_grid(arguments.config, overrides, arguments.grid)
    if arguments.output_dir:
        config = replace_fields(config, {"output_dir": str(arguments.output_dir)})
    if arguments.plan:
        print(*(f"attack at {point}" for point in expand_grid(config, grid)), sep="\n")
        return
    from nerfool_jax.runtime.backend import configure

    configure()
    from nerfool_jax.commands.sweep import run_sweep

    grid_flags = [f"--grid={flag}" for flag in arguments.grid]
    command_line = _format_command(arguments, "--config", arguments.config, *overrides, *grid_flags)
    with ProgressBars() as progress_bars:
        result = run_sweep(
            config,
            grid,
            shard=arguments.shard,
            x_field=arguments.x_field,
            listener=progress_bars,
            command_line=command_line,
        )
    _print_study(result)


def _run_compare(arguments: argparse.Namespace, unknown_arguments: list[str]) -> None:
    if unknown_arguments:
        raise UserError(f"compare takes no {unknown_arguments[0]!r:.80} there. See --help.")
    from nerfool_jax.commands.compare import run_comparison

    directories, command_line = (
        arguments.directories,
        _format_command(arguments, *arguments.directories),
    )
    _print_study(run_comparison(directories, arguments.output_dir, arguments.x_field, command_line))


def _format_command(arguments: argparse.Namespace, *words: str) -> str:
    options = {"--output-dir": arguments.output_dir, "--x-field": arguments.x_field}
    flags = (f"{flag}={value}" for flag, value in options.items() if value)
    return shlex.join(["nerfool", arguments.command, *words, *flags])


def _print_study(result: Any) -> None:
    if not result.summary:
        print("This shard has no attack to run, and no other shard has finished one.")
        return
    print_table(result.summary)
    print("Report:", result.output_directory / "report.html")
