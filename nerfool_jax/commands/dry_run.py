"""`train --dry-run`: checks the inputs and compiles the train step, without writing any output."""

import contextlib

import jax

from nerfool_jax.builders.training import get_batch_size, make_train_step
from nerfool_jax.builders.training_run import TrainingRun, prepare_training_run
from nerfool_jax.config import Config, TrainConfig
from nerfool_jax.runtime import distributed
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.training.loop import restore_or_initialize
from nerfool_jax.training.train_step import TrainStep


def describe_training(config: Config, overwrite: bool, listener: Listener) -> dict[str, str]:
    """Returns what `run_training` would do, as texts by heading. Every host must call it."""
    run = prepare_training_run(config, overwrite, listener)
    if distributed.is_primary_host():
        run.directory.check_run({"identity": run.fingerprint}, overwrite, run.config)
    model, train = run.inputs.model, config.train
    position, state = restore_or_initialize(
        run.checkpoints, model.params, get_batch_size(config), can_resume=not overwrite
    )
    train_step = make_train_step(config, model, state, position.batch)
    sampler = run.data_loader.sampler
    description = {
        "Output": f"{run.directory.path}, from step {position.step:,} to {train.steps:,}",
        "Devices": train_step.layout.format_devices(),
        "Global batch size": train_step.layout.format_batch(),
        "Example": f"{sampler.ray_count:,} rays, {sampler.source_count} source views of "
        f"{sampler.crop_size[1]}x{sampler.crop_size[0]}, {train.adversarial_steps} PGD steps",
        "Learning rates": _format_learning_rates(train),
        "Memory per device": _format_memory(run, train_step),
    }
    distributed.wait_for_all_hosts()
    return description


def _format_learning_rates(train: TrainConfig) -> str:
    parts = [
        f"{train.learning_rate:g}, and {train.encoder_learning_rate:g} for the encoder",
        train.warmup_steps and f"warm-up over {train.warmup_steps:,} steps",
        f"halved every {train.halve_every:,} steps" if train.halve_every else "cosine decay",
        train.clip_norm and f"gradient norm clipped at {train.clip_norm:g}",
    ]
    return "; ".join(part for part in parts if isinstance(part, str))


def _format_memory(run: TrainingRun, train_step: TrainStep) -> str:
    layout = train_step.layout
    batches = run.data_loader.iterate_batches(0, layout.batch_size, layout.local_batch_indices)
    with contextlib.closing(batches):
        memory = train_step.compile(*next(batches)).memory_analysis()
    assert memory
    byte_count = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    ) + memory.temp_size_in_bytes
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return f"{byte_count / 1e9:.3g} GB for the compiled step" + (
        f", of {limit / 1e9:.3g} GB" if limit else ""
    )
