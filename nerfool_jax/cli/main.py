"""Dispatches `nerfool COMMAND` and `python -m nerfool_jax.COMMAND`.

JAX takes seconds to import, so each command is imported only after its config is validated.
"""

import argparse
import contextlib
import dataclasses
import shlex
import sys
from collections.abc import Sequence

from nerfool_jax.cli.display import ProgressBars, print_audit, print_metrics, print_scene_summary
from nerfool_jax.cli.errors import exit_with_error, handle_user_errors
from nerfool_jax.cli.parser import make_parser
from nerfool_jax.cli.protect import run_protect
from nerfool_jax.config import Config
from nerfool_jax.config.flags import load_config
from nerfool_jax.runtime.listener import Listener


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command in `argv`, which defaults to `sys.argv[1:]`."""
    arguments, overrides = make_parser().parse_known_args(argv)
    # `exit_stack` is outermost, so that its contexts see the exit status of a user error.
    with contextlib.ExitStack() as exit_stack, handle_user_errors(arguments.command):
        if "run" in arguments:
            arguments.run(arguments, overrides)
            return
        if arguments.command == "inspect":
            _run_inspect(make_parser().parse_args(argv))
            return
        if arguments.command == "reproduce":
            _run_reproduce(arguments, overrides)
            return
        # `pack` takes the flags of the training run that it prepares.
        config = load_config(
            arguments.config, overrides, arguments.command.replace("pack", "train")
        )
        _configure_backend()
        if arguments.command == "train":
            _run_train(arguments, config, exit_stack)
        elif arguments.command == "pack":
            _run_pack(arguments, config)
        elif arguments.command == "audit":
            _run_audit(arguments, config)
        elif arguments.command == "protect":
            run_protect(arguments, config)
        elif arguments.command == "video":
            _run_video(arguments, config)
        else:
            _run_attack_or_render(arguments, config)


def run_command(command: str) -> None:
    """Runs `command` with the arguments in `sys.argv`."""
    main([command, *sys.argv[1:]])


def _configure_backend() -> None:
    from nerfool_jax.runtime.backend import configure

    configure()


def _run_inspect(arguments: argparse.Namespace) -> None:
    if arguments.picture and arguments.picture.exists():
        exit_with_error(f"--picture: {arguments.picture} exists already. Choose another name.")
    from nerfool_jax.commands.inspect import inspect_scene

    print_scene_summary(
        inspect_scene(arguments.scene, arguments.picture, arguments.format, arguments.depth_range)
    )


def _run_attack_or_render(arguments: argparse.Namespace, config: Config) -> None:
    from nerfool_jax.commands.attack import run_job

    with ProgressBars() as progress_bars:
        result = run_job(
            arguments.command, config, overwrite=arguments.overwrite, listener=progress_bars
        )
    print_metrics(result.metrics)
    print("Report:", result.folder / "report.html")


def _run_audit(arguments: argparse.Namespace, config: Config) -> None:
    from nerfool_jax.commands.audit import run_audit

    with ProgressBars() as progress_bars:
        result = run_audit(config, overwrite=arguments.overwrite, listener=progress_bars)
    print_audit(result.findings)
    print("Report:", result.folder / "report.html")


def _run_video(arguments: argparse.Namespace, config: Config) -> None:
    from nerfool_jax.commands.video import run_video

    with ProgressBars() as progress_bars:
        file = run_video(config, overwrite=arguments.overwrite, listener=progress_bars)
    print("Video:", file)


def _run_reproduce(arguments: argparse.Namespace, overrides: list[str]) -> None:
    from nerfool_jax.reproduction.plan import Plan, Selection

    options = vars(arguments)
    options.update(weights=dict(arguments.weights), overrides=overrides)
    plan = Plan(Selection(**{f.name: options[f.name] for f in dataclasses.fields(Selection)}))
    if arguments.plan:
        print(*plan.trainings, *plan.attacks, sep="\n")
        return
    _configure_backend()
    from nerfool_jax.commands.reproduce import run_reproduction

    with ProgressBars() as progress_bars:
        tables = run_reproduction(plan, arguments.output_dir, progress_bars)
    print(*(table.to_markdown() for table in tables), sep="\n")
    print("Tables:", arguments.output_dir / plan.directory_name)


def _run_pack(arguments: argparse.Namespace, config: Config) -> None:
    from nerfool_jax.commands.pack import pack_collections

    with ProgressBars() as progress_bars:
        data = pack_collections(config, arguments.output_dir, arguments.overwrite, progress_bars)
    print("Train with:", shlex.quote(f"--config.train.data={data}"))


def _run_train(
    arguments: argparse.Namespace, config: Config, exit_stack: contextlib.ExitStack
) -> None:
    from nerfool_jax.commands.dry_run import describe_training
    from nerfool_jax.commands.train import run_training
    from nerfool_jax.runtime import distributed

    cluster_arguments = arguments.coordinator, arguments.hosts, arguments.host
    if arguments.cluster or cluster_arguments != (None, None, None):
        distributed.initialize_distributed(*cluster_arguments)
        exit_stack.enter_context(distributed.abort_on_error_status())
    is_primary_host = distributed.is_primary_host()
    with ProgressBars() if is_primary_host else contextlib.nullcontext(Listener()) as listener:
        if arguments.dry_run:
            summary = describe_training(config, arguments.overwrite, listener)
        else:
            result = run_training(config, overwrite=arguments.overwrite, listener=listener)
            summary = {"Weights": str(result.folder / "weights")}
    if is_primary_host:
        print(*(f"{heading}: {text}" for heading, text in summary.items()), sep="\n")
