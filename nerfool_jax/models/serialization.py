"""Loads and saves models, as PyTorch checkpoints or as Orbax weight directories.

The architecture is always read from the same file or directory as the parameters.
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from nerfool_jax import ops
from nerfool_jax.errors import UserError
from nerfool_jax.models.protocol import Model
from nerfool_jax.models.registry import MODELS, PUBLISHED
from nerfool_jax.models.training_record import FILE_NAME as RECORD_FILE
from nerfool_jax.models.training_record import TrainingRecord
from nerfool_jax.models.validation import build_model, build_network, list_options
from nerfool_jax.storage.atomic_write import atomic_output
from nerfool_jax.storage.downloads import resolve_path
from nerfool_jax.storage.orbax_io import load_arrays, save_arrays
from nerfool_jax.storage.paths import parse_path
from nerfool_jax.storage.remote_cache import locate_path
from weights_convert import CheckpointError, Weights, from_torch, to_torch

FORMAT_VERSION = 1
METADATA_FILE = "model.json"
CUSTOM_MODEL = "own"  # The stored name of any unregistered network. Only its parameters are saved.


def load_model(weights: str | Path, trained_samples: int | None = None, **options: Any) -> Model:
    """Loads a built-in model.

    Args:
        weights: A PyTorch checkpoint or a directory written by `save_model`, as a path or a
            storage URL, or a published name.
        trained_samples: The samples per ray used in training. Needed only if `weights` does not
            record them and they differ from the model's default.
        options: Network fields that the parameters do not determine, such as `pad`. If `samples`
            differs from the trained count, the parameters are adapted to the new spacing.
    """
    path = resolve_path(weights, PUBLISHED, field="model.weights")
    with _wrap_checkpoint_errors(f"model.weights: {path}"):
        stored = _read_directory(path) if path.is_dir() else _read_checkpoint(path)
        if stored.model not in MODELS:
            raise CheckpointError(
                "contains a custom model; load it in a model.loader with nerfool_jax.load_params"
                if stored.model == CUSTOM_MODEL
                else f"contains the unknown model {stored.model!r:.40}; upgrade nerfool-jax"
            )
        for name in options.keys() - list_options(stored.model):
            raise UserError(
                f"model.{name} is set, but {path} is {stored.model}, which has no {name} option. "
                "Remove it from the config."
            )
        build_network(stored.model, stored.architecture | options)  # Also validates `samples`.
        samples = options.pop("samples", None)
        options |= {} if trained_samples is None else {"samples": trained_samples}
        model: Any = build_model(stored._replace(architecture=stored.architecture | options))
    if samples is None or samples == model.network.samples:
        return model
    network, params = model.network.resample(model.params, samples)
    return Model(network, jax.device_put(params))


def read_training_record(weights: str | Path) -> TrainingRecord:
    """Returns the training record of `weights`, which is empty unless nerfool-jax trained them."""
    path = resolve_path(weights, PUBLISHED, field="model.weights")
    with _wrap_checkpoint_errors(f"model.weights: {path}"):
        if not path.is_dir():
            data = _convert_checkpoint(path).attachments.get(RECORD_FILE)
        else:
            data = (path / RECORD_FILE).read_bytes() if (path / RECORD_FILE).exists() else None
        try:
            return TrainingRecord() if data is None else TrainingRecord.from_json(data)
        except ValueError as error:
            raise CheckpointError(f"has an unreadable {RECORD_FILE} ({error})") from error


def new_model(name: str, key: PRNGKeyArray, **options: float) -> Model:
    """Returns a built-in model with randomly initialized parameters.

    Args:
        name: The model's registered name, such as "gnt".
        key: The PRNG key for initialization.
        options: Fields of the network, such as GNT's `depth`.
    """
    if name not in MODELS:
        raise UserError(f"model.network must be one of {', '.join(MODELS)}, not {name!r}.")
    for option in options.keys() - list_options(name):
        raise UserError(
            f"{name} has no {option} option. Its options are {', '.join(list_options(name))}."
        )
    with _wrap_checkpoint_errors("model.options"):
        network = build_network(name, options)
    # With this PRNG, the hundreds of initializers compile in half the time.
    key = jax.random.key(jax.random.bits(key), impl="unsafe_rbg")
    with ops.use_ops("xla"):  # The fastest to trace. The parameters do not depend on the ops.
        return Model(network, jax.jit(network.init)(key))


def save_model(model: Model, folder: str | Path, record: TrainingRecord | None = None) -> None:
    """Saves the architecture as JSON and the parameters as an Orbax checkpoint.

    Args:
        model: The model. For a custom network, only the parameters are saved.
        folder: The output directory or storage URL, which must be new or empty.
        record: The views that `model` was trained on.
    """
    weights = _extract_weights(model)
    with atomic_output(_check_path_unused(folder), METADATA_FILE) as temporary_path:
        temporary_path.mkdir()
        (temporary_path / METADATA_FILE).write_text(_format_metadata(weights))
        if record and record.scenes:
            (temporary_path / RECORD_FILE).write_text(record.to_json())
        save_arrays(temporary_path / "params", weights.params)


def load_params(folder: str | Path) -> Any:
    """Returns the parameters that `save_model` wrote to the directory `folder`.

    Use it in the `model.loader` of a custom model.
    """
    with _wrap_checkpoint_errors(f"model.weights: {folder}"):
        return jax.device_put(_read_directory(locate_path(folder, "model.weights")).params)


def export_model(model: Model, file: str | Path, record: TrainingRecord | None = None) -> list[str]:
    """Writes a checkpoint that the model's PyTorch repository loads without changes.

    Args:
        model: A built-in model.
        file: The output path, which must not exist.
        record: The views that `model` was trained on.

    Returns:
        The command-line flags that the PyTorch code needs for non-default fields. The checkpoint
        also stores those fields, for `load_model`.
    """
    weights = _extract_weights(model)
    if weights.model == CUSTOM_MODEL:
        raise UserError(f"Only {', '.join(MODELS)} can be exported, not {model.network}.")
    spec = MODELS[weights.model]
    defaults = dataclasses.asdict(spec.network_class())
    overrides = {
        name: value for name, value in weights.architecture.items() if value != defaults[name]
    }
    flags = spec.layout.format_flags(overrides)
    attachments = {RECORD_FILE: record.to_json().encode()} if record and record.scenes else {}
    if flags or overrides.keys() & spec.layout.training_only_fields:
        attachments[METADATA_FILE] = _format_metadata(weights).encode()
    with (
        atomic_output(_check_path_unused(file)) as temporary_path,
        _wrap_checkpoint_errors("The model"),
    ):
        to_torch(weights._replace(attachments=attachments), spec.layout, temporary_path)
    return flags


def _extract_weights(model: Model) -> Weights:
    network: Any = model.network
    params = jax.device_get(model.params)
    for name, spec in MODELS.items():
        if type(network) is spec.network_class:
            return Weights(name, dataclasses.asdict(network), params)
    return Weights(CUSTOM_MODEL, {}, params)


def _format_metadata(weights: Weights) -> str:
    metadata = {"model": weights.model, "architecture": weights.architecture}
    return json.dumps({"format_version": FORMAT_VERSION} | metadata, indent=2)


def _parse_metadata(data: bytes) -> tuple[str, dict[str, Any]]:
    """Returns the model name and the architecture in a model.json."""
    metadata = json.loads(data)
    if (version := metadata["format_version"]) != FORMAT_VERSION:
        raise CheckpointError(f"has format version {version!r:.20}; upgrade nerfool-jax to read it")
    return str(metadata["model"]), dict(metadata["architecture"])


def _convert_checkpoint(path: Path) -> Weights:
    return from_torch(path, {name: spec.layout for name, spec in MODELS.items()})


def _read_checkpoint(path: Path) -> Weights:
    """Reads a PyTorch checkpoint. An attached model.json overrides the inferred architecture."""
    weights = _convert_checkpoint(path)
    if METADATA_FILE not in weights.attachments:
        return weights
    with _wrap_read_errors():
        _, architecture = _parse_metadata(weights.attachments[METADATA_FILE])
    return weights._replace(architecture=architecture)


def _read_directory(directory: Path) -> Weights:
    if not (directory / METADATA_FILE).is_file():
        raise CheckpointError(
            f"has no {METADATA_FILE}; use a PyTorch checkpoint or a directory of saved weights"
        )
    with _wrap_read_errors():
        name, architecture = _parse_metadata((directory / METADATA_FILE).read_bytes())
        return Weights(name, architecture, load_arrays(directory / "params"))


def _check_path_unused(output_path: str | Path) -> Path:
    """Returns the absolute `output_path`, unless it is a file or a non-empty directory."""
    path = parse_path(output_path, "The output path").absolute()
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise UserError(f"{path} already exists. Remove it or choose a different output path.")
    return path


@contextlib.contextmanager
def _wrap_read_errors() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # Orbax and TensorStore errors have no common base class.
        raise CheckpointError("is incomplete or damaged; copy or convert it again") from error


@contextlib.contextmanager
def _wrap_checkpoint_errors(subject: str) -> Iterator[None]:
    """Converts a `CheckpointError` to a `UserError` whose message starts with `subject`."""
    try:
        yield
    except CheckpointError as error:
        raise UserError(f"{subject} {error}.") from error
