"""The `reproduce` command: runs a plan's trainings and attacks, and writes the paper's tables."""

import shlex
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from nerfool_jax.commands.attack import RunResult
from nerfool_jax.commands.planner import Planner
from nerfool_jax.commands.train import run_training
from nerfool_jax.config import Config, replace_fields
from nerfool_jax.errors import UserError
from nerfool_jax.metrics.lpips import load_published_weights
from nerfool_jax.models.registry import PUBLISHED as PUBLISHED_WEIGHTS
from nerfool_jax.reproduction.plan import RESERVED_FIELDS, AttackSpec, Plan, TrainingSpec
from nerfool_jax.reproduction.tables import Cell, Table
from nerfool_jax.runs.directory import RunDirectory
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.scenes.loading import list_scenes
from nerfool_jax.storage.downloads import resolve_path
from nerfool_jax.studies.directory import RUNS_DIRECTORY
from nerfool_jax.visualization.paper_tables import Measurement, format_paper_csv, make_paper_table
from nerfool_jax.visualization.table_export import TextTable


class TablesDirectory(RunDirectory):
    """The output directory. All selections share it, since runs are named by their fingerprint."""

    @property
    def owned(self) -> tuple[str, ...]:
        return (RUNS_DIRECTORY,)


@dataclass(frozen=True)
class Failure:
    """Why a run has no result: `status` goes in the cell, and `reason` below the table."""

    status: str
    reason: str


def run_reproduction(
    plan: Plan, output_dir: Path, listener: Listener | None = None
) -> list[TextTable]:
    """Runs or resumes the runs of `plan` in `output_dir`, and returns its tables.

    The table files are rewritten after each attack, so an interrupted command leaves partial
    results. A `UserError` in one run marks its cells and does not stop the other runs.
    """
    directory, listener = TablesDirectory(output_dir), listener or Listener()
    runner = _PlanRunner(plan, directory, listener)
    if any("lpips" in plan.make_attack_config(attack).metrics for attack in plan.attacks):
        load_published_weights()
    with directory.lock():
        directory.open_run({"identity": {"command": "reproduce"}}, overwrite=False)
        for attack in runner.planner.track_progress(plan.attacks):
            runner.results[attack] = runner.run_attack(attack)
            result_tables = [runner.write_table(table) for table in plan.tables]
    return result_tables


class _PlanRunner:
    def __init__(self, plan: Plan, directory: TablesDirectory, listener: Listener) -> None:
        self.plan, self.directory, self.listener = plan, directory, listener
        self.results: dict[AttackSpec, RunResult | Failure] = {}
        self.planner = Planner(directory.path / RUNS_DIRECTORY, listener)
        self._cache: dict[tuple[Any, str], Any] = {}

    def run_attack(self, attack: AttackSpec) -> RunResult | Failure:
        config = self.plan.make_attack_config(attack)
        if failure := self._check_data(config.scene.path):
            return failure
        if attack.training:
            weights = self._train_weights(attack.training)
            if isinstance(weights, Failure):
                return weights
            config = replace_fields(config, {"model.weights": weights})
        labels = {
            name: attrgetter(name)(config) for name in RESERVED_FIELDS if name != "output_dir"
        }
        job = partial(self.planner.run_attack, config, labels)
        return self._check_weights(config) or self._call_once(attack, "failed", job)

    def write_table(self, table: Table) -> TextTable:
        attacks = [attack for cell in table.list_cells() for attack in self.plan.list_attacks(cell)]
        results = [self.results.get(attack) for attack in attacks]
        notes = [self._describe_settings()]
        for result in results:
            if isinstance(result, Failure):
                notes.append(f"{result.status}: {result.reason}")
        for result in results:
            if isinstance(result, RunResult):
                notes += result.metrics.get("warnings", ())
        result_table = make_paper_table(table, self._get_measurement, list(dict.fromkeys(notes)))
        stem = f"{self.plan.directory_name}/table{table.number}"
        self.directory.write_text(f"{stem}.md", result_table.to_markdown())
        self.directory.write_text(f"{stem}.csv", format_paper_csv(table, self._get_measurement))
        self.directory.write_text(f"{stem}.tex", result_table.to_latex())
        return result_table

    def _get_measurement(self, cell: Cell) -> Measurement:
        results = []
        for attack in self.plan.list_attacks(cell):
            result = self.results.get(attack)
            if not isinstance(result, RunResult):
                return Measurement(status=result.status if result else "not yet run")
            results.append(result)
        if not results:
            return Measurement()
        scene_scores = [result.metrics["mean"][cell.kind] for result in results]
        if not all(cell.metric in scores for scores in scene_scores):
            return Measurement(status="not measured")
        is_partial = len(results) < len(cell.scenes)
        return Measurement(
            statistics.fmean(scores[cell.metric] for scores in scene_scores),
            f"{len(results)} of {len(cell.scenes)} scenes" if is_partial else "",
            tuple(f"{RUNS_DIRECTORY}/{result.folder.name}" for result in results),
        )

    def _train_weights(self, training: TrainingSpec) -> str | Failure:
        """Returns the path of the trained weights."""
        config = self.plan.make_training_config(training)
        for path in (config.scene.path, *(path for path, _, _ in config.train.data)):
            if failure := self._check_data(path):
                return failure

        def train_model() -> str:
            self.listener.note(f"Training: {training}")
            result = run_training(config, listener=self.listener, group=self.planner.group)
            return str(result.folder / "weights")

        return self._check_weights(config) or self._call_once(training, "failed", train_model)

    def _check_data(self, path: str) -> Failure | None:
        result = self._call_once(path, "no data", partial(list_scenes, path, field="scene"))
        return result if isinstance(result, Failure) else None

    def _check_weights(self, config: Config) -> Failure | None:
        name = config.model.weights
        if config.model.loader or not name:
            return None
        resolve_weights = partial(resolve_path, name, PUBLISHED_WEIGHTS, "weights")
        result = self._call_once(name, "no weights", resolve_weights)
        return result if isinstance(result, Failure) else None

    def _call_once(self, key: Any, failure_status: str, function: Callable[[], Any]) -> Any:
        """Returns `function()`, or a `Failure` if it raises `UserError`.

        Both are cached under `key`, so a failed download is not retried for every cell.
        """
        cache_key = key, failure_status
        if cache_key not in self._cache:
            try:
                self._cache[cache_key] = function()
            except UserError as error:
                self._cache[cache_key] = Failure(failure_status, str(error))
                self.listener.note(f"{failure_status.capitalize()}: {error}")
        return self._cache[cache_key]

    def _describe_settings(self) -> str:
        selection = self.plan.selection
        flags = [f"--variant={selection.variant}", f"--scale={selection.scale:g}"]
        flags += selection.overrides
        flags += [f"--weights={model}={name}" for model, name in selection.weights.items()]
        if selection.configs:
            flags.append(f"--configs={selection.configs}")
        return f"Run with {shlex.join(flags)}. SSIM follows TensorFlow's definition for all models."
