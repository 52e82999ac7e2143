"""The console output of `protect`."""

import argparse

from nerfool_jax.cli.display import ProgressBars
from nerfool_jax.config import Config


def run_protect(arguments: argparse.Namespace, config: Config) -> None:
    """Runs the command, and prints its scores and what they do not cover."""
    from nerfool_jax.commands.protect import run_protection
    from nerfool_jax.visualization.protection_report import LIMITS, describe_files

    with ProgressBars() as progress_bars:
        result = run_protection(config, overwrite=arguments.overwrite, listener=progress_bars)
    metric = config.metrics[0]
    for row in result.summary["scores"]:
        scores = ", ".join(f"{kind} {mean[metric]:.2f}" for kind, mean in row["mean"].items())
        novel_psnr = row["mean"]["protected"]["novel_psnr"]
        role = "" if row["in_ensemble"] else " (transfer)"
        height, width = row["size"]
        print(f"{row['weights']}{role} at {width}x{height}, {metric.upper()}: {scores}")
        print(f"  at novel poses, PSNR against the clean render: {novel_psnr:.2f}")
    print(LIMITS, *describe_files(result.summary), sep="\n")
    print("Publish:", result.scene_directory)
    print("Report:", result.output_directory / "report.html")
