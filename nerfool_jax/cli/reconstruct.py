"""The arguments and console output of `reconstruct`."""

import argparse
import shlex
import signal
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nerfool_jax.cli.arguments import expand_path
from nerfool_jax.cli.display import ProgressBars, print_scene_summary
from nerfool_jax.errors import UserError

if TYPE_CHECKING:
    from nerfool_jax.commands.reconstruct import ReconstructionRecord

DEFAULT_FRAME_COUNT = 60
FRAME_COUNTS, SEEDS = range(4, 1001), range(2**31)
MAX_LISTED_NAME_COUNT = 5


def add_reconstruct_parser(commands: Any) -> None:
    """Adds the command to the subparsers `commands`."""
    description = "Estimate the camera poses of photographs or a video, and write them as a scene."
    command = commands.add_parser(
        "reconstruct", help=description, description=description, allow_abbrev=False
    )
    command.add_argument(
        "input",
        type=expand_path,
        metavar="PHOTOS_OR_VIDEO",
        help="directory of photographs, which is searched recursively, or a video file",
    )
    command.add_argument(
        "--output-dir", type=expand_path, required=True, help="new or empty directory for the scene"
    )
    command.add_argument(
        "--max-frames",
        type=int,
        metavar="N",
        help=f"maximum number of frames to extract from a video (default: {DEFAULT_FRAME_COUNT})",
    )
    command.add_argument("--seed", type=int, default=0, help="seed of RANSAC (default: 0)")
    command.set_defaults(run=_run_reconstruct)


def _run_reconstruct(arguments: argparse.Namespace, unknown_arguments: list[str]) -> None:
    if unknown_arguments:
        raise UserError(
            f"unrecognized arguments: {shlex.join(unknown_arguments):.200}. See --help."
        )
    if arguments.max_frames is not None and arguments.input.is_dir():
        raise UserError(f"--max-frames applies to a video, but {arguments.input} is a directory.")
    frame_count = DEFAULT_FRAME_COUNT if arguments.max_frames is None else arguments.max_frames
    for flag, value, valid in (
        ("--max-frames", frame_count, FRAME_COUNTS),
        ("--seed", arguments.seed, SEEDS),
    ):
        if value not in valid:
            raise UserError(f"{flag} must be from {valid[0]} to {valid[-1]}, not {value}.")
    from nerfool_jax.commands.reconstruct import reconstruct_scene

    # SIGTERM unwinds like Ctrl-C, which removes the staging directory.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ProgressBars() as progress_bars:
            record = reconstruct_scene(
                arguments.input, arguments.output_dir, frame_count, arguments.seed, progress_bars
            )
    except KeyboardInterrupt:
        print("Interrupted. No scene was written; run again to start over.", file=sys.stderr)
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, previous_handler or signal.SIG_DFL)
    print_scene_summary(_summarize_record(record, is_video=arguments.input.is_file()))
    _print_next_commands(arguments.output_dir)


def _summarize_record(record: ReconstructionRecord, is_video: bool) -> list[tuple[str, str]]:
    count = len(record.registered)
    total = f"{count + len(record.unregistered)} {'frames' if is_video else 'photographs'}"
    renamed = {
        origin: "converted or renamed in the scene"
        for name, origin in record.registered.items()
        if name != origin and not is_video
    }
    rows = [
        ("Registered", f"{count} of {total}"),
        *(("Not registered", text) for text in _group_by_reason(record.unregistered)),
        *(("Skipped", text) for text in _group_by_reason(record.skipped)),
        *(("Note", text) for text in _group_by_reason(renamed)),
        ("Cameras", str(record.camera_count)),
        ("Points", f"{record.point_count:,}"),
        ("Reprojection error", f"{record.reprojection_error:.2f} pixels"),
    ]
    if record.rotated_count:
        text = "have an EXIF rotation. The files keep it, but renders show the stored pixels."
        rows.append(("Note", f"{record.rotated_count} photographs {text}"))
    return rows


def _group_by_reason(reasons: dict[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    return [
        f"{len(names)} ({reason}): {', '.join(names[:MAX_LISTED_NAME_COUNT])}"
        + ", ... (see reconstruction.json)" * (len(names) > MAX_LISTED_NAME_COUNT)
        for reason, names in groups.items()
    ]


def _print_next_commands(directory: Path) -> None:
    path = f"./{directory}" if str(directory).startswith("-") else str(directory)
    print("Next:")
    for command in (
        ("inspect", path),
        ("attack", "--config", "capture", f"--config.scene.path={path}"),
    ):
        print("  nerfool", shlex.join(command))
