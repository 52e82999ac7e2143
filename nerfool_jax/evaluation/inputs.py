"""The scene, the model and the views that a command evaluates."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nerfool_jax.models.protocol import Model
from nerfool_jax.models.training_record import TrainingRecord
from nerfool_jax.runtime.listener import Listener
from nerfool_jax.scenes.scene import Scene


@dataclass(frozen=True)
class Inputs:
    scene: Scene
    model: Model
    sources: dict[int, tuple[int, ...]]  # Source view indices by target view, in target order.
    training_record: TrainingRecord = TrainingRecord()  # noqa: RUF009 (It is immutable.)
    warnings: tuple[str, ...] = ()  # Reasons to distrust the scores. They are stored with them.
    # By dotted field name, the traced program of each custom part, which fingerprints hash.
    custom_programs: Mapping[str, list[Any]] = field(default_factory=dict)

    def announce(self, listener: Listener) -> None:
        """Reports the image directory and the warnings."""
        if self.scene.files:
            directory = os.path.commonpath([file.parent for file in self.scene.files])
            listener.note(f"Reading the images in {directory}")
        for warning in self.warnings:
            listener.note(warning)
