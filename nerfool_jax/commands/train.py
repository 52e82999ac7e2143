"""The `train` command: opens the run directory, runs the training loop and exports the weights."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from nerfool_jax.builders.training import get_batch_size, make_train_step
from nerfool_jax.builders.training_run import TrainingRun, prepare_training_run
from nerfool_jax.commands.validation import run_validation
from nerfool_jax.config import Config
from nerfool_jax.errors import UserError
from nerfool_jax.models.protocol import Model
from nerfool_jax.runs.fingerprint import describe_run
from nerfool_jax.runs.manifest import read_description
from nerfool_jax.runs.records import Record
from nerfool_jax.runtime import distributed
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.runtime.signals import StopRequest, StopRequestedError
from nerfool_jax.training.loop import TrainingLoop, restore_or_initialize
from nerfool_jax.training.run_writer import RunWriter
from nerfool_jax.training.weights_export import export_weights


@dataclass(frozen=True)
class TrainingResult:
    """The output directory, which is a `UPath` in object storage, and the trained model."""

    folder: Path
    model: Model


def run_training(
    config: Config,
    *,
    overwrite: bool = False,
    listener: Listener | None = None,
    group: Path | None = None,
) -> TrainingResult:
    """Runs the `train` command, resuming from the latest checkpoint. Every host must call it.

    On SIGINT or SIGTERM it saves a checkpoint, then raises `KeyboardInterrupt`.

    Args:
        config: The run's settings.
        overwrite: Replaces a run in the output directory instead of resuming it.
        listener: Receives progress updates and messages.
        group: The parent of the default output directory, in place of results/.
    """
    listener = listener or Listener()
    run = prepare_training_run(config, overwrite, listener, group)
    with StopRequest() as stop, contextlib.ExitStack() as exit_stack:
        if distributed.is_primary_host():
            exit_stack.enter_context(run.directory.lock())
            run.directory.check_inputs_outside(run.config, run.inputs.scene.files)
            description = describe_run(run.config, run.fingerprint)
            history = {} if overwrite else _describe_extensions(run)
            run.directory.open_run(description | history, overwrite, run.config)
        try:
            model = _train_model(run, listener, stop)
        except StopRequestedError:
            exit_stack.close()
            distributed.wait_for_all_hosts()
            raise KeyboardInterrupt from None
    distributed.wait_for_all_hosts()
    return TrainingResult(run.directory.path, model)


def _train_model(run: TrainingRun, listener: Listener, stop: StopRequest) -> Model:
    """Restores the latest checkpoint, trains, and then exports and validates the final model."""
    config, inputs, data_loader = run.config, run.inputs, run.data_loader
    position, state = restore_or_initialize(
        run.checkpoints, inputs.model.params, get_batch_size(config)
    )
    if position.step:
        listener.note(f"Resuming from step {position.step}.")
    inputs.announce(listener)
    train_step = make_train_step(config, inputs.model, state, position.batch)
    listener.note(train_step.layout.format_summary())
    writer = None
    if distributed.is_primary_host():
        writer = RunWriter(run.directory, run.checkpoints, position.step)

    def validate_model(model: Model, step: int) -> None:
        run_validation(config, replace(inputs, model=model), step, writer, listener, stop)

    with writer or contextlib.nullcontext():
        position = TrainingLoop(
            config.train,
            train_step,
            data_loader,
            position,
            writer=writer,
            validate=validate_model,
            listener=listener,
            stop=stop,
        ).run()
        model = train_step.get_model()
        if writer:
            writer.wait_until_written()
            run.directory.check_lock()
            scenes, record = data_loader.iterate_scenes(position.examples), inputs.training_record
            export_weights(model, run.directory.path / "weights", position.step, record, scenes)
        if config.train.validate_every:
            validate_model(model, position.step)
    return model


def _describe_extensions(run: TrainingRun) -> Record:
    """Returns config.json's record of the run's previous values of `train.steps`.

    Under a cosine decay, an extended run differs from a new run of the same length.
    """
    directory, step_count = run.directory.path, run.config.train.steps
    description = read_description(directory) or {}
    earlier_steps = list(description.get("earlier_steps", ()))
    stored_step_count = description.get("train", {}).get("steps", step_count)
    latest_step = max(run.checkpoints.list_steps(), default=0)
    if latest_step > step_count:
        raise UserError(
            f"train.steps={step_count}, but the run in {directory} has completed "
            f"{latest_step} steps. Raise train.steps, or set a different output_dir."
        )
    if latest_step and stored_step_count != step_count:
        earlier_steps.append(stored_step_count)
    return {"earlier_steps": earlier_steps} if earlier_steps else {}
