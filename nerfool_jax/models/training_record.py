"""Records the views that a model was trained on. Stored with the weights as training.json."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from nerfool_jax.scenes.scene import Scene
from nerfool_jax.scenes.signature import compute_signature, signatures_match

FORMAT_VERSION = 1
FILE_NAME = "training.json"


@dataclass(frozen=True)
class TrainedScene:
    """A training scene and the indices of the views that were trained on."""

    name: str  # Informational only. Scenes are matched by `signature`.
    signature: tuple[float, ...]
    views: tuple[int, ...]


@dataclass(frozen=True)
class TrainingRecord:
    """The contents of training.json."""

    step: int = 0  # The training step at which the weights were written.
    scenes: tuple[TrainedScene, ...] = ()

    @classmethod
    def from_json(cls, data: bytes | str) -> TrainingRecord:
        """Raises `ValueError` if `data` is corrupt or has an unsupported format version."""
        try:
            record: Any = json.loads(data)
            if record["format_version"] != FORMAT_VERSION:
                raise ValueError(f"unsupported format_version {record['format_version']!r:.20}")
            scenes = (
                TrainedScene(
                    str(entry["name"]),
                    tuple(map(float, entry["signature"])),
                    tuple(map(int, entry["views"])),
                )
                for entry in record["scenes"]
            )
            return cls(int(record["step"]), tuple(scenes))
        except (LookupError, OverflowError, RecursionError, TypeError) as error:
            raise ValueError("missing or invalid fields") from error

    def to_json(self) -> str:
        """Returns the JSON text that `from_json` parses."""
        return json.dumps({"format_version": FORMAT_VERSION} | asdict(self))

    def extend(self, step: int, scenes: Iterable[Scene]) -> TrainingRecord:
        """Returns the record after `step` steps on the known views of `scenes`."""
        added = (
            TrainedScene(
                entry.name, tuple(compute_signature(entry)), tuple(entry.known_views().tolist())
            )
            for entry in scenes
        )
        return TrainingRecord(step, tuple(dict.fromkeys((*self.scenes, *added))))

    def find_views(self, scene: Scene) -> frozenset[int]:
        """Returns the views of `scene` that were trained on."""
        signature = compute_signature(scene)
        matches = (entry for entry in self.scenes if signatures_match(entry.signature, signature))
        return frozenset(view for match in matches for view in match.views)
