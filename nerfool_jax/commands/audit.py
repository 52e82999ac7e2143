"""The `audit` command: several attacks at several budgets on each checkpoint."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nerfool_jax.builders.attack_assets import load_attack_assets
from nerfool_jax.builders.audit import list_audit_attacks, make_transfer_settings
from nerfool_jax.builders.evaluator import make_scorer
from nerfool_jax.builders.inputs import load_inputs, select_untrained_targets
from nerfool_jax.builders.migration import restore_paper_recipe
from nerfool_jax.builders.missing_downloads import report_missing_downloads
from nerfool_jax.commands.attack import RunResult
from nerfool_jax.commands.planner import Planner
from nerfool_jax.config import Config, replace_fields
from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.evaluation.robustness_checks import (
    TRANSFER_PREFIX,
    Case,
    Cases,
    find_worst_case,
    run_robustness_checks,
)
from nerfool_jax.runs.directory import RunDirectory
from nerfool_jax.runs.fingerprint import compute_fingerprint, describe_run, get_default_directory
from nerfool_jax.runs.records import Record
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.storage.paths import parse_local_path
from nerfool_jax.visualization.report import write_audit_report

Checkpoint = tuple[Config, Inputs]
AttackRun = tuple[str, float, RunResult]  # The attack's name, its epsilon and its result.


class AuditDirectory(RunDirectory):
    @property
    def owned(self) -> tuple[str, ...]:
        return "runs", "audit.json", "report.html"


@dataclass(frozen=True)
class AuditResult:
    """What `run_audit` returns: the output directory, and the contents of audit.json."""

    folder: Path
    findings: Record


@dataclass(frozen=True)
class _AuditJob:
    checkpoint_index: int
    name: str
    epsilon: float
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"attack {self.name} at epsilon {self.epsilon:g}"


def run_audit(
    config: Config, *, overwrite: bool = False, listener: Listener | None = None
) -> AuditResult:
    """Runs the `audit` command. A repeated call runs only the attacks that are missing.

    Args:
        config: The settings, as `load_config` returns them.
        overwrite: Whether to replace a different run in `config.output_dir`.
        listener: Receives the progress and the scores.
    """
    listener = listener or Listener()
    _check_config(config)
    parse_local_path(config.output_dir, "output_dir")  # Rejects a URL before any download.
    config = config if overwrite else restore_paper_recipe(config, listener)
    with report_missing_downloads(config, "audit"):
        checkpoints = _load_checkpoints(config, listener)
        first_inputs = checkpoints[0][1]
        make_scorer(config, first_inputs.scene)
        surrogates = _load_surrogates(config, checkpoints)
        identities = [
            compute_fingerprint(
                settings, inputs, load_attack_assets(settings, inputs).get_contents()
            )
            for settings, inputs in checkpoints
        ]
    identity = identities[0] | {"command": "audit", "model": [i["model"] for i in identities]}
    output_dir = config.output_dir or get_default_directory(first_inputs.scene, identity)
    config = replace_fields(config, {"output_dir": output_dir})
    directory = AuditDirectory(parse_local_path(output_dir, "output_dir"))
    with directory.lock():
        directory.check_inputs_outside(config, first_inputs.scene.files)
        directory.open_run(describe_run(config, identity), overwrite, config)
        first_inputs.announce(listener)
        findings = _run_attacks(config, checkpoints, surrogates, directory.path / "runs", listener)
        directory.write_json("audit.json", findings)
        write_audit_report(directory, first_inputs.scene, config, findings)
    return AuditResult(directory.path, findings)


def _check_config(config: Config) -> None:
    attack = config.attack
    if attack.threat == "pose" or attack.goal or attack.load:
        raise UserError(
            "An audit sweeps epsilon for the lowest PSNR, so it takes no attack.goal, attack.load "
            'or attack.threat="pose". Use the attack command for those.'
        )
    if not (attack.epsilon and attack.steps and "psnr" in config.metrics):
        raise UserError(
            "An audit needs attack.epsilon and attack.steps above 0, and PSNR in metrics."
        )


def _load_checkpoints(config: Config, listener: Listener) -> list[Checkpoint]:
    """Returns each checkpoint's config and inputs. All are scored on the same target views."""
    names = config.audit.weights or (config.model.weights,)
    configs = [replace_fields(config, {"model.weights": name, "output_dir": ""}) for name in names]
    all_inputs = [load_inputs(settings, listener) for settings in configs]
    if len({tuple(inputs.sources) for inputs in all_inputs}) == 1:
        return list(zip(configs, all_inputs, strict=True))
    scene = all_inputs[0].scene
    trained_views = {v for inputs in all_inputs for v in inputs.training_record.find_views(scene)}
    targets = select_untrained_targets(scene, trained_views)
    return _load_checkpoints(replace_fields(config, {"scene.targets": targets}), Listener())


def _load_surrogates(config: Config, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Returns those of `audit.surrogates` that are not audited, on the audited target views."""
    audited = [settings.model.weights for settings, _ in checkpoints]
    settings, inputs = checkpoints[0]
    configs = [
        replace_fields(settings, {"model.weights": name, "scene.targets": tuple(inputs.sources)})
        for name in config.audit.surrogates
        if name not in audited
    ]
    return [(surrogate, load_inputs(surrogate)) for surrogate in configs]


def _run_attacks(
    config: Config,
    checkpoints: list[Checkpoint],
    surrogates: list[Checkpoint],
    group: Path,
    listener: Listener,
) -> Record:
    planner, everything = Planner(group, listener), checkpoints + surrogates
    runs = [list[AttackRun]() for _ in everything]

    def run_jobs(jobs: list[_AuditJob]) -> None:
        for job in planner.track_progress(jobs):
            settings, inputs = everything[job.checkpoint_index]
            weights = settings.model.weights
            labels = {"attack": job.name, "attack.epsilon": job.epsilon, "model.weights": weights}
            result = planner.run_attack(replace_fields(settings, job.settings), labels, inputs)
            runs[job.checkpoint_index].append((job.name, job.epsilon, result))

    run_jobs([
        _AuditJob(index, name, settings["attack.epsilon"], settings)
        for index, (_, inputs) in enumerate(everything)
        for name, settings in list_audit_attacks(config, inputs)
        if index < len(checkpoints) or name == "adam"
    ])  # fmt: skip
    run_jobs([
        _AuditJob(
            index,
            TRANSFER_PREFIX + everything[other][0].model.weights,
            epsilon,
            make_transfer_settings(config, result.folder),
        )
        for index, other in itertools.product(range(len(checkpoints)), range(len(everything)))
        for name, epsilon, result in runs[other]
        if name == "adam" and other != index
    ])  # fmt: skip
    models = [
        _summarize_checkpoint(checkpoint_config, checkpoint_runs)
        for (checkpoint_config, _), checkpoint_runs in zip(checkpoints, runs, strict=False)
    ]
    models.sort(key=lambda model: -model["psnr"])
    findings: Record = {"epsilon": config.attack.epsilon, "models": models}
    warnings = dict.fromkeys(warning for _, inputs in checkpoints for warning in inputs.warnings)
    return findings | ({"warnings": list(warnings)} if warnings else {})


def _summarize_checkpoint(config: Config, runs: list[AttackRun]) -> Record:
    attacks: Cases = {}
    for name, epsilon, result in runs:
        attacks.setdefault(name, []).append(_make_case(config, name, epsilon, result))
    clean = _make_case(config, "clean", 0, runs[0][2])
    worst = {case["epsilon"]: find_worst_case(attacks, case["epsilon"]) for case in attacks["adam"]}
    return {
        "weights": config.model.weights or "your model",
        "psnr": worst[config.attack.epsilon]["mean"]["psnr"],
        "checks": run_robustness_checks(attacks, clean["mean"]["psnr"]),
        "worst": [clean, *worst.values()],
        "attacks": attacks,
    }


def _make_case(config: Config, name: str, epsilon: float, result: RunResult) -> Case:
    kind = "attacked" if epsilon else "clean"

    def select_scores(record: Record) -> Record:  # A run may hold more, from an earlier audit.
        return {n: record[kind][n] for n in config.metrics}

    run = f"runs/{result.folder.name}"
    views = [
        {"index": view["index"], "attack": name, "run": run, "scores": select_scores(view)}
        | ({"psnr_margin": view["psnr_margin"][kind]} if "psnr_margin" in view else {})
        for view in result.metrics["views"]
    ]
    return {"epsilon": epsilon, "mean": select_scores(result.metrics["mean"]), "views": views}
