"""Progress and score callbacks of the commands."""

from collections.abc import Mapping
from typing import Any


class Listener:
    """Receives progress events and scores. The methods do nothing; override those that you need."""

    def overall(self, text: str, done: int, total: int) -> None:
        """Reports that `done` of `total` target views or training steps are complete."""

    def task(self, name: str, done: int, total: int) -> None:
        """Reports that `done` of `total` units of the current subtask `name` are complete."""

    def note(self, text: str) -> None:
        """Reports a message that should remain visible, such as a warning."""

    def log_scores(self, scores: dict[str, float], labels: dict[str, Any]) -> None:
        """Reports a target view's scores once they are stored. A resumed run does not repeat them.

        Args:
            scores: By render and metric, such as "clean_psnr" and "attacked_psnr".
            labels: The directory of the "run" and the index of the "view". In a sweep, an audit or
                a reproduction, also the config fields that vary between runs, by dotted name.
        """


class NestedListener(Listener):
    """Forwards tasks, and scores with `labels` added, to `outer`, which reports the progress."""

    def __init__(self, outer: Listener, labels: Mapping[str, Any] | None = None) -> None:
        self._outer, self._labels = outer, dict(labels or {})

    def task(self, name: str, done: int, total: int) -> None:
        self._outer.task(name, done, total)

    def log_scores(self, scores: dict[str, float], labels: dict[str, Any]) -> None:
        self._outer.log_scores(scores, self._labels | labels)
