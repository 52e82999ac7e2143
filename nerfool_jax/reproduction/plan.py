"""Plans the deduplicated runs that the selected table cells need, and builds their configs."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nerfool_jax.config import Config, replace_fields
from nerfool_jax.config.flags import read_config, reject_ineffective_fields
from nerfool_jax.errors import UserError
from nerfool_jax.reproduction.tables import Cell, Table, load_paper_tables

COMPONENT_KINDS = ("density", "color")
# The paper states no weight for Eq. 6.
PAPER_UNIVERSAL_SETTINGS = {"attack.poses": 1, "attack.depth_weight": 0.01}
# The config fields that vary between cells and cannot be overridden, each with its remedy.
RESERVED_FIELDS = {
    "output_dir": "use --output-dir",
    "scene.path": "use --data and --scenes",
    "model.weights": "use --weights",
    **dict.fromkeys(
        ("attack.epsilon", "attack.scope", "attack.load", "attack.components", "scene.num_sources"),
        "the tables set it",
    ),
}


@dataclass(frozen=True)
class Selection:
    """The flags of `reproduce`. An empty `tables`, `scenes` or `models` selects all."""

    tables: Sequence[int] = ()
    scenes: Sequence[str] = ()
    models: Sequence[str] = ()
    scale: float = 1.0
    variant: str = "paper"
    data: Path | None = None
    weights: Mapping[str, str] = field(default_factory=dict)
    configs: Path | None = None
    overrides: Sequence[str] = ()


@dataclass(frozen=True)
class TrainingSpec:
    """Identifies a training run."""

    model: str
    stage: str  # "pretrain" or "finetune"
    adversarial: bool
    scene: str  # The fine-tuning scene. Empty for pretraining, which all scenes share.

    def __str__(self) -> str:
        scene_text = f" on {self.scene}" * (self.stage == "finetune")
        return f"{self.stage} {self.model}{scene_text}{', adversarially' * self.adversarial}"


@dataclass(frozen=True)
class AttackSpec:
    """Identifies an attack run, on the weights from `training` if that is set."""

    model: str
    dataset: str
    scene: str
    epsilon: float
    sources: int
    scope: str
    training: TrainingSpec | None

    def __str__(self) -> str:
        details = f", {self.sources} sources" * bool(self.sources)
        details += f", {self.scope}" * (self.scope != "view")
        details += f", after: {self.training}" * bool(self.training)
        return f"attack {self.model} on {self.scene} at epsilon {self.epsilon:g}{details}"


class Plan:
    """The tables, attacks and trainings of `selection`. Raises `UserError` if it is invalid."""

    def __init__(self, selection: Selection) -> None:
        self.selection, tables = selection, load_paper_tables()
        _check_selection(selection, tables)
        self.tables = [tables[number] for number in sorted(set(selection.tables or tables))]
        self.attacks: dict[AttackSpec, bool] = {}  # The value of `attack.components`.
        for cell in _list_cells(self.tables):
            for attack in self.list_attacks(cell):
                self.attacks[attack] = (
                    self.attacks.get(attack, False) or cell.kind in COMPONENT_KINDS
                )
        if not self.attacks:
            raise UserError(
                "The selected --tables have no cell for the selected --models and --scenes. "
                "Omit one of these flags."
            )
        trainings = (attack.training for attack in self.attacks if attack.training)
        self.trainings = list(dict.fromkeys(trainings))
        self.make_attack_config(next(iter(self.attacks)))  # Validates the overrides.

    @property
    def directory_name(self) -> str:
        """The name of the tables' directory, which is unique to the selection."""
        selection = self.selection
        sorted_flags = (
            sorted(selection.scenes),
            sorted(selection.models),
            sorted(selection.weights.items()),
        )
        checksum = zlib.crc32(
            ascii([*sorted_flags, selection.data, selection.configs, *selection.overrides]).encode()
        )
        return f"tables-{selection.variant}-{selection.scale:g}-{checksum:08x}"

    def list_attacks(self, cell: Cell) -> list[AttackSpec]:
        """Returns one attack per selected scene of `cell`; none if its model is not selected."""
        if cell.model not in (self.selection.models or [cell.model]):
            return []

        def make_attack(scene: str) -> AttackSpec:
            training_scene = scene if cell.training == "finetune" else ""
            training = TrainingSpec(cell.model, cell.training, cell.adversarial, training_scene)
            return AttackSpec(
                cell.model, cell.dataset, scene, float(cell.epsilon), cell.sources, cell.scope,
                training if cell.training else None,
            )  # fmt: skip

        selected_scenes = self.selection.scenes or cell.scenes
        return [make_attack(scene) for scene in cell.scenes if scene in selected_scenes]

    def make_attack_config(self, attack: AttackSpec) -> Config:
        """Returns the config of `attack`. If it has a `training`, replace `model.weights`."""
        config = self._load_config(attack.dataset, attack.model, attack.dataset, attack.scene)
        settings: dict[str, Any] = {
            "attack.epsilon": attack.epsilon,
            "attack.scope": attack.scope,
            "attack.components": self.attacks[attack],
            "scene.num_sources": attack.sources or config.scene.num_sources,
        }
        if attack.scope == "universal" and self.selection.variant == "paper":
            overridden = {_parse_field_name(override) for override in self.selection.overrides}
            settings |= {
                name: value
                for name, value in PAPER_UNIVERSAL_SETTINGS.items()
                if name not in overridden
            }
        return replace_fields(config, settings)

    def make_training_config(self, training: TrainingSpec) -> Config:
        """Returns the config of `training`, with image sizes scaled by `selection.scale`."""
        config = self._load_config(training.stage, training.model, "llff", training.scene)
        train, scale = config.train, self.selection.scale
        settings: dict[str, Any] = {
            "train.validate_every": 0,  # The subsequent attacks evaluate the weights.
            "train.adversarial_steps": (train.adversarial_steps or 1) * training.adversarial,
            "train.crop": tuple(int(side * scale) for side in train.crop),
            "train.data": tuple(
                (path, weight, factor / scale) for path, weight, factor in train.data
            ),
        }
        if training.stage == "pretrain":
            # The fingerprint includes the scene, which pretraining only validates on, so fix it.
            placeholder_scene = {"scene.path": "generated/0", "scene.factor": 4.0, "scene.size": ()}
            return replace_fields(config, settings | placeholder_scene | {"model.weights": ""})
        return replace_fields(config, settings | {"train.data": ()})

    def _load_config(self, family: str, model: str, dataset: str, scene: str) -> Config:
        selection, name = self.selection, f"{family}_{model}"
        if selection.configs and (custom_file := selection.configs / f"{name}.py").is_file():
            name = str(custom_file)
        variant = "" if selection.variant == "default" else f":{selection.variant}"
        config, ineffective_fields = read_config(name + variant, selection.overrides)
        # The overrides apply to every run, so these fields may take effect in another run.
        exempt_prefixes = ("model.", "train.")
        reject_ineffective_fields(
            {
                field_name: reason
                for field_name, reason in ineffective_fields.items()
                if not field_name.startswith(exempt_prefixes)
            }
        )
        path = f"{dataset}/{scene}"
        return replace_fields(config, {
            "output_dir": "",
            "scene.path": str(selection.data / path) if selection.data else path,
            "scene.factor": config.scene.factor / selection.scale,
            "scene.size": tuple(round(side * selection.scale) for side in config.scene.size),
            "model.weights": selection.weights.get(model, config.model.weights),
        })  # fmt: skip


def _list_cells(tables: Sequence[Table]) -> list[Cell]:
    return [cell for table in tables for cell in table.list_cells()]


def _check_selection(selection: Selection, tables: dict[int, Table]) -> None:
    cells = _list_cells(list(tables.values()))
    models = dict.fromkeys(cell.model for cell in cells)
    scenes = dict.fromkeys(scene for cell in cells for scene in cell.scenes)
    flags: dict[str, tuple[Any, Any]] = {
        "--tables": (selection.tables, tables),
        "--scenes": (selection.scenes, scenes),
        "--models": (selection.models, models),
        "--weights": (selection.weights, models),
    }
    for flag, (values, choices) in flags.items():
        for name in (name for name in values if name not in choices):
            options = ", ".join(map(str, choices))
            raise UserError(f"{flag}: the paper has no {name}. Choose from {options}.")
    if not 0 < selection.scale <= 1:
        raise UserError(f"--scale must be above 0 and at most 1, not {selection.scale}.")
    for flag, directory in (("--data", selection.data), ("--configs", selection.configs)):
        if directory and not directory.is_dir():
            raise UserError(f"{flag}: {directory} is not a directory.")
    for name in RESERVED_FIELDS.keys() & map(_parse_field_name, selection.overrides):
        raise UserError(
            f"{name} varies between cells and cannot be overridden; {RESERVED_FIELDS[name]}."
        )


def _parse_field_name(override: str) -> str:
    return override.removeprefix("--config.").partition("=")[0]
