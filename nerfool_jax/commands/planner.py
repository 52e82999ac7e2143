"""Validates and runs the attacks of `sweep`, `audit` and `reproduce` in one group directory."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nerfool_jax.builders.attack_assets import load_attack_assets
from nerfool_jax.builders.evaluator import make_scorer
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.builders.missing_downloads import report_missing_downloads
from nerfool_jax.commands.attack import RunResult, run_job
from nerfool_jax.config import Config, replace_fields
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.runs.fingerprint import compute_fingerprint, get_default_directory
from nerfool_jax.runtime.listener import Listener, NestedListener


@dataclass
class Planner:
    """Names each run by its fingerprint, so that equal runs are one and a repeated run resumes.

    The runs share their clean renders, and consecutive ones their scene and model.
    """

    group: Path
    listener: Listener
    _loaded: tuple[Config, Inputs] | None = None  # Only the latest, which bounds the memory.
    _notes: set[str] = field(default_factory=set)

    def track_progress[T](self, jobs: Collection[T]) -> Iterator[T]:
        """Yields `jobs`, and reports each one's `str` as the overall progress."""
        for index, job in enumerate(jobs):
            self.listener.overall(f"{index + 1} of {len(jobs)}: {job}", index, len(jobs))
            yield job

    def validate_attack(self, config: Config) -> Path:
        """Reads and checks every input of the attack, and returns its directory without writing."""
        with report_missing_downloads(config, "attack"):
            inputs = self._load_inputs(config)
            contents = load_attack_assets(config, inputs).get_contents()
        config = replace_fields(config, {"scene.targets": tuple(inputs.sources)})
        identity = compute_fingerprint(config, inputs, contents)
        return Path(get_default_directory(inputs.scene, identity, self.group))

    def run_attack(
        self, config: Config, labels: Mapping[str, Any], inputs: Inputs | None = None
    ) -> RunResult:
        """Runs or resumes the attack. The listener receives its scores with `labels`."""
        with report_missing_downloads(config, "attack"):
            inputs = inputs or self._load_inputs(config)
        return run_job(
            "attack",
            replace_fields(config, {"output_dir": ""}),
            listener=NestedListener(self.listener, labels),
            inputs=inputs,
            group=self.group,
        )

    def _load_inputs(self, config: Config) -> Inputs:
        if not self._loaded or make_inputs_key(self._loaded[0]) != make_inputs_key(config):
            self._loaded = None  # Frees the previous model first.
            inputs = load_inputs(config)
            make_scorer(config, inputs.scene)
            self._loaded = config, inputs
            for note in (*inputs.scene.notes, *inputs.warnings):
                if note not in self._notes:
                    self._notes.add(note)
                    self.listener.note(note)
        return self._loaded[1]


def make_inputs_key(config: Config) -> str:
    """Returns a text that is equal for live configs with the same `load_inputs` and scorer."""
    model, attack = config.model, config.attack
    return repr([
        config.scene, model, config.stride, config.crop, config.metrics, attack.scope, attack.load,
        None if model.weights or model.loader else config.seed,
        id(model.loader), id(config.defense.custom),
        # These are traced with all of the attack's settings.
        (attack, id(attack.custom_threat), id(attack.custom_optimizer))
        if attack.custom_threat or attack.custom_optimizer else None,
    ])  # fmt: skip
