"""The `protect` command: writes a copy of a capture in which every image is perturbed."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nerfool_jax.builders.attack_assets import load_attack_assets
from nerfool_jax.builders.evaluator import make_scorer
from nerfool_jax.builders.inputs import load_inputs, open_scene
from nerfool_jax.builders.missing_downloads import report_missing_downloads
from nerfool_jax.builders.protection import (
    check_protection_config,
    make_capture_attack,
    make_protection_scorer,
    select_scored_views,
)
from nerfool_jax.config import Config, replace_fields
from nerfool_jax.errors import UserError
from nerfool_jax.runs.fingerprint import (
    compute_protection_fingerprint,
    describe_run,
    get_default_directory,
)
from nerfool_jax.runs.manifest import read_description
from nerfool_jax.runs.protection_directory import ProtectionDirectory
from nerfool_jax.runs.protection_state import ProtectionState
from nerfool_jax.runs.records import Record
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.scenes.capture_listing import list_capture
from nerfool_jax.scenes.hashing import hash_files
from nerfool_jax.scenes.perturbed_files import check_budget
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.storage.paths import parse_local_path
from nerfool_jax.visualization.protection_report import write_protection_report


@dataclass(frozen=True)
class ProtectionResult:
    """What `run_protection` returns.

    Attributes:
        output_directory: Holds the copy, the report and the optimizer's state.
        scene_directory: The protected copy, which is the only part to publish.
        summary: The contents of protection.json.
    """

    output_directory: Path
    scene_directory: Path
    summary: Record


def run_protection(
    config: Config, *, overwrite: bool = False, listener: Listener | None = None
) -> ProtectionResult:
    """Runs the `protect` command, or resumes an interrupted run of it.

    Args:
        config: The settings, as `load_config` returns them.
        overwrite: Whether to replace a different run in `config.output_dir`.
        listener: Receives the progress.
    """
    listener, epsilon = listener or Listener(), config.attack.epsilon
    check_protection_config(config)
    parse_local_path(config.output_dir, "output_dir")  # Rejects a URL before any download.
    with report_missing_downloads(config, "protect"):
        inputs = select_scored_views(config, load_inputs(config, listener))
        assets = load_attack_assets(config, inputs)
        make_scorer(config, inputs.scene)  # Downloads what the metrics need.
        scorer = make_protection_scorer(config, inputs, assets)
    for scale in sorted(set(config.protect.score_scales) - scorer.list_sizes().keys()):
        listener.note(f"protect.score_scales: {scale:g} is skipped, as too small or too large.")
    attack, stored = make_capture_attack(config, inputs, assets), inputs.scene.stored
    assert stored and attack.scene.stored
    listing = list_capture(stored, lambda path: bool(read_description(path)))
    images = [stored.root / path for paths in listing.images for path in paths]
    for file in images:
        check_budget(file, epsilon)

    config = replace_fields(config, {"scene.targets": tuple(inputs.sources)})
    digests = [hash_files(images), *(path.as_posix() for paths in listing.images for path in paths)]
    identity = compute_protection_fingerprint(
        config, inputs, assets.get_contents()["ensemble"], digests
    )
    output_dir = config.output_dir or get_default_directory(inputs.scene, identity)
    config = replace_fields(config, {"output_dir": output_dir})
    directory = ProtectionDirectory(parse_local_path(output_dir, "output_dir"))
    if directory.path.resolve() == stored.directory.resolve():
        raise UserError(f"output_dir is the scene's directory, {output_dir}. Set a different one.")
    with directory.lock():
        directory.check_inputs_outside(config, images)
        directory.open_run(describe_run(config, identity), overwrite, config)
        inputs.announce(listener)
        listener.overall("Optimizing", 0, 3)
        state = ProtectionState(directory.path / "state")
        attack.optimize(state, partial(listener.task, "Steps"))

        def get_perturbation(view: int) -> np.ndarray:
            return 255 * state.read(view, attack.initial_variables)[0][0]

        listener.overall("Writing the images", 1, 3)
        records = directory.write_scene(
            attack.scene.stored, listing, get_perturbation, epsilon, partial(listener.task, "Views")
        )
        listener.overall("Scoring the written files", 2, 3)
        scene_directory = directory.scene_directory / stored.get_relative_path(stored.directory)
        protected = _open_copy(config, inputs.scene, scene_directory)
        results = list(scorer.score_models(protected, partial(listener.task, "Views")))
        summary = {
            "epsilon": epsilon,
            "scores": [scores for scores, _ in results],
            "images": records,
            "copied": [path.as_posix() for path in listing.copied],
            "omitted": [path.as_posix() for path in listing.omitted],
            "warnings": list(inputs.warnings),
        }
        directory.write_json("protection.json", summary)
        previews = [images for _, images in results]
        write_protection_report(directory, inputs.scene, protected, config, summary, previews)
        listener.overall("Done", 3, 3)
    return ProtectionResult(directory.path, directory.scene_directory, summary)


def _open_copy(config: Config, scene: Scene, directory: Path) -> Scene:
    """Loads the copy as its recipient would, and checks that it shows the same views."""
    copy = open_scene(replace(config.scene, path=str(directory)))
    assert copy.stored and scene.stored
    expected, actual = (
        [stored.get_relative_path(file) for file in stored.originals]
        for stored in (scene.stored, copy.stored)
    )
    if actual != expected:
        raise UserError(
            f"The camera file in {directory} refers to other images than the protected ones. "
            f"Make the image paths of {config.scene.path} relative, and run again."
        )
    return copy
