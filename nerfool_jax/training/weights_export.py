"""Writes the final weights of a training run."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from nerfool_jax.models.protocol import Model
from nerfool_jax.models.serialization import (
    METADATA_FILE,
    load_params,
    read_training_record,
    save_model,
)
from nerfool_jax.models.training_record import TrainingRecord
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.storage.atomic_write import atomic_output, rename_directory
from nerfool_jax.storage.remote import open_local_copy
from nerfool_jax.training.optimizer import ParameterFlattener


def export_weights(
    model: Model,
    directory: Path,
    step: int,
    initial_record: TrainingRecord,
    scenes: Iterable[Scene],
) -> None:
    """Saves `model` in `directory`, unless that already holds this step's weights.

    Args:
        model: The trained model.
        directory: The destination. A shorter run's weights there are renamed to `weights-STEP`.
        step: The number of completed steps.
        initial_record: The training record of the weights from which the run started.
        scenes: The scenes that the run sampled. Iterated only if the weights are written.
    """
    stored_step = None
    if (directory / METADATA_FILE).exists():
        with open_local_copy(directory) as stored:
            stored_step = read_training_record(stored).step
            # Weights without a training record report step 0.
            if stored_step == step or (stored_step == 0 and _has_same_params(model, stored)):
                return
    record = initial_record.extend(step, scenes)
    with atomic_output(directory, METADATA_FILE) as temporary_path:
        save_model(model, temporary_path, record)
        if stored_step is not None:
            suffix = f"{stored_step:09d}" if stored_step else "earlier"
            rename_directory(directory, directory.with_name(f"weights-{suffix}"), METADATA_FILE)


def _has_same_params(model: Model, directory: Path) -> bool:
    flatten = ParameterFlattener(model.params).flatten
    return np.array_equal(flatten(load_params(directory), np), flatten(model.params, np))
