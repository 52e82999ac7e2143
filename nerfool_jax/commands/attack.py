"""The `attack` and `render` commands: evaluate each target view, and store it when it is done."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from nerfool_jax.builders.attack_assets import load_attack_assets
from nerfool_jax.builders.evaluator import make_evaluator
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.builders.migration import restore_paper_recipe
from nerfool_jax.builders.missing_downloads import report_missing_downloads
from nerfool_jax.config import Config, replace_fields
from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.runs.exported_sources import check_export, export_sources
from nerfool_jax.runs.fingerprint import (
    compute_fingerprint,
    describe_run,
    get_default_directory,
    name_clean_render,
)
from nerfool_jax.runs.records import Record
from nerfool_jax.runs.result_store import ResultStore
from nerfool_jax.runs.stored_evaluation import StoredEvaluation
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.runtime.timing import Stopwatch
from nerfool_jax.storage.paths import parse_local_path
from nerfool_jax.visualization.report import write_report

Command = Literal["render", "attack"]


@dataclass(frozen=True)
class RunResult:
    """What `run_job` returns: the output directory, and the contents of metrics.json."""

    folder: Path
    metrics: Record


def run_job(
    command: Command,
    config: Config,
    *,
    overwrite: bool = False,
    listener: Listener | None = None,
    inputs: Inputs | None = None,
    group: Path | None = None,
) -> RunResult:
    """Runs the `attack` or `render` command, or resumes an interrupted run of it.

    Args:
        command: "attack" or "render".
        config: The settings, as `load_config` returns them.
        overwrite: Whether to replace a different run in `config.output_dir`.
        listener: Receives the progress.
        inputs: An already loaded scene and model, in place of those that `config` names.
        group: The parent of the default directory. Runs in one group share their clean renders.
    """
    with open_job(command, config, overwrite, listener, inputs, group) as result:
        return result


@contextlib.contextmanager
def open_job(
    command: Command,
    config: Config,
    overwrite: bool = False,
    listener: Listener | None = None,
    inputs: Inputs | None = None,
    group: Path | None = None,
) -> Iterator[RunResult]:
    """Like `run_job`, but yields the result while the output directory is still locked."""
    if command not in get_args(Command):
        raise UserError(f"run_job's command must be 'attack' or 'render', not {command!r:.40}.")
    listener = listener or Listener()
    parse_local_path(config.output_dir, "output_dir")  # Rejects a URL before any download.
    config = config if overwrite else restore_paper_recipe(config, listener)
    with Stopwatch("attack", "render") as stopwatch:
        # Every input is read and validated before anything is written or replaced.
        with report_missing_downloads(config, command):
            inputs = inputs or load_inputs(config, listener)
            assets = load_attack_assets(config, inputs) if command == "attack" else None
            evaluator = make_evaluator(config, inputs, assets, stopwatch, listener)
        is_exported = command == "attack" and config.attack.export
        if is_exported:
            check_export(inputs.scene, set().union(*inputs.sources.values()), config.attack.epsilon)
        config = replace_fields(config, {"scene.targets": tuple(inputs.sources)})
        identity = compute_fingerprint(config, inputs, assets.get_contents() if assets else None)
        output_dir = config.output_dir or get_default_directory(inputs.scene, identity, group)
        config = replace_fields(config, {"output_dir": output_dir})
        is_shared = bool(evaluator.attack and evaluator.attack.is_shared)
        store = ResultStore(parse_local_path(output_dir, "output_dir"), is_shared)
        clean_render_cache = {
            index: group / "clean" / name_clean_render(identity, index)
            for index in inputs.sources
            if group
        }
        with store.lock():
            store.check_inputs_outside(config, inputs.scene.files)
            store.open_run(describe_run(config, identity), overwrite, config)
            inputs.announce(listener)
            saved_views = assets.saved_views if assets else {}
            evaluation = StoredEvaluation(evaluator, store, saved_views, clean_render_cache)
            metrics = evaluation.run(config.metrics)
            for index in inputs.sources if is_exported else ():
                directory = store.path if is_shared else store.get_view_directory(index)
                views = store.read_adversarial_views(index)
                export_sources(directory, inputs.scene, views, config.attack.epsilon)
            write_report(store, inputs.scene, config, metrics, True)
            yield RunResult(store.path, metrics)
