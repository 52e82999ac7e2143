"""Loads the files, models and code that an attack's settings name, before it starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nerfool_jax.attacks.compatibility import check_compatibility
from nerfool_jax.attacks.depth_priors import Estimator
from nerfool_jax.attacks.image_objectives import FeatureDistance, LPIPSError, SSIMError
from nerfool_jax.attacks.objective_terms import ObjectiveTerms
from nerfool_jax.attacks.objectives import ColorError, DepthError, WeightedSum
from nerfool_jax.attacks.optimizers import Recipe
from nerfool_jax.builders.custom_objective import CustomObjective, render_example_rays
from nerfool_jax.builders.custom_parts import make_custom_recipe
from nerfool_jax.builders.inputs import open_model, open_scene
from nerfool_jax.builders.threat import make_threat
from nerfool_jax.builders.transfer import load_adversarial_views
from nerfool_jax.config import AttackConfig, Config
from nerfool_jax.errors import UserError
from nerfool_jax.evaluation.adversarial_views import AdversarialViews
from nerfool_jax.evaluation.inputs import Inputs
from nerfool_jax.geometry.cameras import Views
from nerfool_jax.models.monocular_depth import load_depth_estimator
from nerfool_jax.models.protocol import Model
from nerfool_jax.rendering.api import check_sources
from nerfool_jax.rendering.density_color_mixing import check_has_density
from nerfool_jax.runs.fingerprint import list_opaque_contents
from nerfool_jax.scenes.image_io import Size, read_rgba_image

COLOR_OBJECTIVES: dict[str, Callable[[float], Any]] = {  # Each takes `attack.transparency`.
    "mse": ColorError,
    "ssim": SSIMError,
    "lpips": LPIPSError,
    "features": lambda _: FeatureDistance(),
}


@dataclass(frozen=True)
class AttackAssets:
    mask: np.ndarray | None  # The pixels that may change.
    goal: np.ndarray | None
    goal_mask: np.ndarray | None
    depth_maps: dict[int, np.ndarray]  # By source view.
    depth_estimator: Estimator | None
    ensemble: tuple[Model, ...]
    custom_recipe: Recipe | None  # A new one for each view would compile the attack again.
    color_objective: Any  # That of `attack.loss`.
    custom_objective: CustomObjective | None
    saved_views: dict[int, AdversarialViews]  # Those of `attack.load`, by target view.

    def get_contents(self) -> dict[str, Any]:
        """Returns, by config field, the pytrees that a fingerprint hashes in place of its path."""
        if self.saved_views:
            saved = self.saved_views.values()
            return {
                "load": [
                    (np.array(v.sources), v.images, v.unrounded, v.camera_to_world) for v in saved
                ]
            }
        objective = self.custom_objective
        return {
            "mask": self.mask,
            "goal": self.goal,
            "goal_mask": self.goal_mask,
            "depth_maps": self.depth_maps,
            "ensemble": [(model, list_opaque_contents(model)) for model in self.ensemble],
            "objective": objective and (objective.program.encode(), objective.constants),
        }


def load_attack_assets(config: Config, inputs: Inputs) -> AttackAssets:
    """Reads and validates everything that `config.attack` names."""
    attack, size = config.attack, inputs.scene.cameras.size
    views = inputs.scene.views(next(iter(inputs.sources.values())))
    _check_model_settings(config, inputs.model, views)
    ensemble = tuple(
        open_model(replace(config.model, weights=weights, options=()), config.seed)
        for weights in attack.ensemble
    )
    for model in ensemble:
        check_sources(model, views)
    color_objective = COLOR_OBJECTIVES[attack.loss](attack.transparency)
    mask, models = _make_pixel_mask(attack, size), (inputs.model, *ensemble)
    threat = make_threat(attack, len(views.images), mask)
    if not attack.load:
        _check_combination(attack, models, views, threat, attack.objective or color_objective)
    goal, goal_mask = _read_goal(attack, size) if attack.goal else (None, None)
    return AttackAssets(
        mask,
        goal,
        goal_mask,
        _read_depth_maps(Path(attack.depth_maps).expanduser(), inputs) if attack.depth_maps else {},
        load_depth_estimator(attack.depth_model) if attack.depth_prior == "monocular" else None,
        ensemble,
        make_custom_recipe(attack) if attack.custom_optimizer else None,
        color_objective,
        CustomObjective.trace(attack.objective, inputs.model, views, threat)
        if attack.objective
        else None,
        load_adversarial_views(config, inputs, open_scene) if attack.load else {},
    )


def _check_model_settings(config: Config, model: Model, views: Views) -> None:
    attack, source_count = config.attack, len(views.images)
    if attack.components:
        check_has_density(model)
    if attack.views > source_count:
        raise UserError(f"attack.views is {attack.views}, but there are {source_count} sources.")
    preset = config.origin[1]["attack"]["transparency"] if config.origin else None
    if attack.ensemble or attack.transparency in (0, AttackConfig.transparency, preset):
        return
    if render_example_rays.eval_shape(model, views).thickness is None:
        raise UserError("attack.transparency is set but has no effect: the model has no density.")


def _check_combination(
    attack: AttackConfig, models: tuple[Model, ...], views: Views, threat: Any, color_loss: Any
) -> None:
    terms: Any = ((1.0, color_loss), *[(1.0, DepthError())] * bool(attack.depth_weight))
    check_compatibility(models, views, threat, WeightedSum(terms))
    has_patches = ObjectiveTerms.split(color_loss).on_patches
    if attack.poses > 1 and (has_patches or any(model.renders_images for model in models)):
        raise UserError("attack.poses has no effect: images and patches take one pose per step.")


def _make_pixel_mask(attack: AttackConfig, size: Size) -> np.ndarray | None:
    if not (attack.mask or attack.patch):
        return None
    top, left, bottom, right = np.round(np.multiply(attack.patch or (0, 0, 1, 1), size * 2))
    y, x = np.indices(size)
    box = (top <= y) & (y < bottom) & (left <= x) & (x < right)
    return _check_not_empty(box & _read_mask(attack.mask, size), "attack.mask and attack.patch")


def _read_goal(attack: AttackConfig, size: Size) -> tuple[np.ndarray, np.ndarray]:
    image = read_rgba_image(Path(attack.goal).expanduser(), size) / np.float32(255)
    mask = image[..., 3] * _read_mask(attack.goal_mask, size)
    return image[..., :3], _check_not_empty(mask, "attack.goal and attack.goal_mask")


def _read_mask(file: str, size: Size) -> np.ndarray:
    """Returns where the image is bright and opaque; without a `file`, every pixel."""
    if not file:
        return np.ones(size, bool)
    image = read_rgba_image(Path(file).expanduser(), size) / 255
    return image[..., :3].max(axis=-1) * image[..., 3] >= 0.5


def _check_not_empty(mask: np.ndarray, fields: str) -> np.ndarray:
    if not mask.any():
        raise UserError(f"{fields} select no pixel. Make the region white and opaque.")
    return mask


def _read_depth_maps(directory: Path, inputs: Inputs) -> dict[int, np.ndarray]:
    files, scene = sorted(directory.glob("[!.]*.npy")), inputs.scene
    if len(files) != len(scene):
        raise UserError(
            f"attack.depth_maps: {directory} has {len(files)} .npy files, but {scene.name} has "
            f"{len(scene)} views. Give one per view, named in the same order."
        )
    indices = sorted(set().union(*inputs.sources.values()))
    maps = {index: _read_depth_map(files[index]) for index in indices}
    if len({depth.shape for depth in maps.values()}) > 1:
        raise UserError(f"attack.depth_maps: the maps in {directory} differ in size.")
    return maps


def _read_depth_map(file: Path) -> np.ndarray:
    try:
        depth = np.lib.format.open_memmap(file, "r").squeeze()  # Never unpickles.
    except Exception as error:  # NumPy's header parser raises several unrelated types.
        raise UserError(f"attack.depth_maps: {file} is not an array of numbers.") from error
    if depth.ndim != 2 or depth.dtype.kind not in "fiu" or not (depth > 0).any():
        raise UserError(f"attack.depth_maps: {file} must hold (height, width) positive depths.")
    return np.array(depth, np.float32)
