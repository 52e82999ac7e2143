"""Resolves a config into a training run: its inputs, its fingerprint and its directory."""

from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np

from nerfool_jax.builders.attack_assets import load_attack_assets
from nerfool_jax.builders.dataset import hash_training_data, make_data_loader
from nerfool_jax.builders.evaluator import make_scorer
from nerfool_jax.builders.inputs import load_inputs
from nerfool_jax.builders.migration import find_version_1_training_run, restore_version_1_sampling
from nerfool_jax.builders.missing_downloads import report_missing_downloads
from nerfool_jax.config import Config, DefenseConfig
from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.runs.fingerprint import (
    compute_fingerprint,
    compute_training_fingerprint,
    get_default_directory,
    hash_arrays,
)
from nerfool_jax.runs.records import Record
from nerfool_jax.runs.training_directory import TrainingDirectory
from nerfool_jax.runtime import distributed
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.storage.paths import parse_path
from nerfool_jax.training.checkpoints import Checkpoints
from nerfool_jax.training.data_loader import DataLoader
from nerfool_jax.training.optimizer import ParameterFlattener


@dataclass(frozen=True)
class TrainingRun:
    """Only host 0 may access `directory` and `checkpoints`."""

    config: Config  # With its `output_dir` set.
    inputs: Inputs
    data_loader: DataLoader
    fingerprint: Record
    directory: TrainingDirectory
    checkpoints: Checkpoints


def prepare_training_run(
    config: Config, overwrite: bool, listener: Listener, group: Path | None = None
) -> TrainingRun:
    """Reads and validates every input, and writes nothing. Every host must call it.

    See `run_training` for the arguments.
    """
    is_primary_host = distributed.is_primary_host()
    distributed.connect_devices()
    _check_config(config)
    if is_primary_host and config.output_dir:
        TrainingDirectory(parse_path(config.output_dir, "output_dir")).check_access()
    with report_missing_downloads(config, "train"):
        inputs = load_inputs(config, listener)
        if not jax.tree.leaves(inputs.model.params):
            raise UserError("The model has no JAX parameters, so there is nothing to train.")
        data_loader = make_data_loader(config, inputs, listener)
        validation_fingerprint = _check_validation(config, inputs)
    fingerprint = compute_training_fingerprint(config, inputs, hash_training_data(config, inputs))
    train_settings = replace(config.train, data=())  # Data paths may differ by host.
    shared_settings = fingerprint, train_settings, validation_fingerprint
    distributed.check_hosts_agree(hash_arrays([repr(shared_settings)]))

    output_dir = config.output_dir or get_default_directory(
        inputs.scene, fingerprint | {"steps": config.train.steps}, group
    )
    can_resume = is_primary_host and not overwrite
    if version_1_run := can_resume and find_version_1_training_run(config, inputs, group):
        output_dir, fingerprint = str(version_1_run[0]), version_1_run[1]
    if distributed.broadcast_from_primary(np.int32(bool(version_1_run))):
        inputs = restore_version_1_sampling(config, inputs)
    directory = TrainingDirectory(parse_path(output_dir, "output_dir"))
    flattener = ParameterFlattener(inputs.model.params)
    checkpoints = Checkpoints(directory.path / "checkpoints", flattener, directory.check_lock)
    config = replace(config, output_dir=output_dir)
    return TrainingRun(config, inputs, data_loader, fingerprint, directory, checkpoints)


def _check_config(config: Config) -> None:
    """Rejects settings that training would ignore."""
    attack = config.attack
    if config.train.adversarial_steps and (attack.views or attack.mask or attack.patch):
        raise UserError(
            "Adversarial training perturbs every pixel of each cropped source view, so it does not "
            "support attack.views, attack.mask or attack.patch. Pass those to the attack command."
        )
    if config.defense != DefenseConfig():
        raise UserError(
            "Training does not apply a defense. Pass defense.* to the attack or audit command."
        )


def _check_validation(config: Config, inputs: Inputs) -> Record | None:
    """Returns its fingerprint. Fails now if it lacks a file, rather than hours into the run."""
    if not config.train.validate_every:
        return None
    if distributed.is_primary_host():
        make_scorer(config, inputs.scene)
    return compute_fingerprint(config, inputs, load_attack_assets(config, inputs).get_contents())
