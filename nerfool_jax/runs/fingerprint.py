"""A run's fingerprint, which config.json stores as `identity`, and the rest of that file.

Fingerprints are stored and hashed into directory names. Their keys, the order of the keys and
every byte that is hashed are therefore frozen.
"""

import hashlib
import json
import platform
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np

from nerfool_jax.config import Config, iterate_fields
from nerfool_jax.config.ineffective import THREAT_FIELDS
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.models.protocol import Model
from nerfool_jax.ops.dispatch import get_ops_name
from nerfool_jax.runs.manifest import hash_identity, read_version_1, remove_model_code
from nerfool_jax.runs.records import Record
from nerfool_jax.runs.source_code import list_source_code
from nerfool_jax.scenes.scene import Scene

FINGERPRINT_VERSION = 2  # `builders/migration.py` resumes the runs of version 1.
RECORDED_PACKAGES = ("nerfool-jax", "jax", "jaxlib", "flax", "optax", "numpy")


def compute_fingerprint(
    config: Config, inputs: Inputs, attack_contents: dict[str, Any] | None
) -> Record:
    """Returns all that determines the results of `attack` or `render`, whatever the files' paths.

    Args:
        config: The run's settings.
        inputs: Its scene, model and views.
        attack_contents: The pytrees that attack settings name, by field; None for `render`.
    """
    command = "render" if attack_contents is None else "attack"
    indices = sorted(set(inputs.sources).union(*inputs.sources.values()))
    images = (inputs.scene.images_uint8[index] for index in indices)
    identity = _compute_common_fingerprint(command, config, inputs, images)
    identity["scene"]["sources"] = list(inputs.sources.values())
    del identity["train"]
    # LPIPS and the components can be added to a finished run, from its stored files.
    identity["metrics"] = [name for name in config.metrics if name != "lpips"]
    identity["attack"].pop("components", None)
    if attack_contents is None:
        del identity["attack"]
        if not (config.defense.noise or config.defense.custom):
            del identity["seed"]
        return identity
    if config.attack.load:
        identity["attack"] = {"surface": config.attack.surface}
    for name, tree in attack_contents.items():
        if leaves := jax.tree.leaves(tree):
            identity["attack"][name] = hash_arrays(leaves)
    return identity


def compute_training_fingerprint(config: Config, inputs: Inputs, data: Iterable[Any]) -> Record:
    """Returns all that determines the weights after each step, given the digests of the `data`.

    It excludes `train.steps` and the logging intervals, so those can change on resume.
    """
    identity = _compute_common_fingerprint("train", config, inputs, data)
    train, attack = identity["train"], identity.pop("attack")
    train["data"] = [weight_and_factor for _, *weight_and_factor in train["data"]]
    del identity["metrics"], identity["stride"], identity["crop"]
    identity["scene"].pop("sources", None)  # Only validation reads them.
    del train["steps"], train["log_every"], train["save_every"], train["validate_every"]
    if train["adversarial_steps"]:
        identity["attack"] = {name: attack[name] for name in THREAT_FIELDS if name in attack}
    return identity


def compute_protection_fingerprint(
    config: Config, inputs: Inputs, ensemble: Any, file_digests: Iterable[Any]
) -> Record:
    """Returns all that determines the files that `protect` writes. Its scoring may change."""
    identity = _compute_common_fingerprint("protect", config, inputs, file_digests)
    del identity["train"], identity["metrics"], identity["stride"], identity["crop"]
    del identity["scene"]["targets"]
    if not identity["attack"].pop("adaptive", True):  # The defense is then only scored.
        identity.pop("defense", None)
    identity["attack"]["ensemble"] = hash_arrays(jax.tree.leaves(ensemble))
    return identity | {"protect": {"scales": config.protect.scales, "jpeg": config.protect.jpeg}}


def name_clean_render(identity: Record, target: int) -> str:
    """Returns a file name that is equal for all runs with the same clean render of `target`."""
    sections = [identity.get(name) for name in ("scene", "model", "stride", "defense")]
    seed = identity["seed"] if {"noise", "custom"} & set(identity.get("defense", ())) else None
    return f"{hash_arrays([json.dumps([*sections, seed, target])])}.npz"


def get_default_directory(scene: Scene, identity: Record, parent: Path | None = None) -> str:
    """Returns the directory that is named after `identity`, so that the same run resumes in it."""
    prefix = f"{parent or 'results'}/{identity['command']}-{scene.name}-"
    version_1_directory = prefix + hash_identity(remove_model_code(identity))
    if read_version_1(Path(version_1_directory)):
        return version_1_directory
    return prefix + hash_identity(identity)


def describe_run(config: Config, identity: Record) -> Record:
    """Returns the contents of config.json: settings, versions, the device and `identity`."""
    versions = {
        name: package.version
        for name in RECORDED_PACKAGES
        for package in metadata.distributions(name=name)
    }
    device = jax.local_devices()[0]
    return {
        **_serialize_settings(config, include_default_options=True),
        "versions": {"python": platform.python_version()} | versions,
        "device": {
            "platform": device.platform,
            "kind": device.device_kind,
            "count": jax.local_device_count(),
            "ops": get_ops_name(),
        },
        "fingerprint_version": FINGERPRINT_VERSION,
        "identity": identity,
    }


def list_opaque_contents(model: Model) -> list[Any]:
    """Returns the source code and the weights of a wrapped model, which are not in its pytree."""
    network: Any = model.network
    if not getattr(network, "is_opaque", False):
        return []
    code, tensors = network.list_contents()
    return [*list_source_code(code), *tensors]


def hash_arrays(*groups: Iterable[Any]) -> str:
    """Returns 16 hexadecimal digits of the SHA-256 of every array's bytes, in order."""
    digest = hashlib.sha256()
    for group in groups:
        for array in group:
            digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:16]


def _compute_common_fingerprint(
    command: str, config: Config, inputs: Inputs, data: Iterable[Any]
) -> Record:
    identity: Record = {"command": command}
    identity |= _serialize_settings(config, include_default_options=False)
    del identity["audit"], identity["video"], identity["protect"]
    identity["attack"].pop("export", None)  # It can be added to a finished run.
    for name, program in inputs.custom_programs.items():
        section, field = name.split(".")
        if field in identity[section]:  # An audit removes the optimizer from most of its runs.
            identity[section][field] = hash_arrays(program)
    if not identity["defense"]:
        del identity["defense"]
    del identity["output_dir"], identity["scene"]["path"], identity["scene"]["splits"]
    identity["model"].pop("trained_samples", None)  # The digest of the weights covers it.
    scene, model = inputs.scene, inputs.model
    split = scene.test_views, scene.source_views
    identity["scene"]["contents"] = hash_arrays(jax.tree.leaves(scene.cameras), split, data)
    network = [type(model.network).__name__, repr(getattr(model.network, "__dict__", ""))]
    # Random weights depend on the seed, and in their last bits on the hardware.
    weights = jax.tree.leaves(model.params) if config.model.weights or config.model.loader else []
    weights += list_opaque_contents(model)
    identity["model"]["weights"] = hash_arrays(network, weights or [config.seed])
    if config.model.loader:
        identity["model"]["code"] = hash_arrays(list_source_code(type(model.network)))
    return identity


def _serialize_settings(config: Config, include_default_options: bool) -> Record:
    """Returns the settings as nested JSON, with functions by their names."""
    settings: Record = {}
    for name, field, value in iterate_fields(config):
        section = settings.setdefault(name.partition(".")[0], {}) if "." in name else settings
        is_default_option = field.metadata.get("optional") and value == field.default
        if callable(value):
            section[field.name] = getattr(value, "__qualname__", type(value).__name__)
        elif include_default_options or not is_default_option:
            section[field.name] = value
    return settings
