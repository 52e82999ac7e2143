"""Short texts for the values of a comparison's fields."""

from collections.abc import Iterable
from itertools import takewhile
from pathlib import PurePath
from typing import Any

from nerfool_jax.studies.comparison import Comparison

MAX_PATH_LENGTH = 24

Labels = dict[str, dict[Any, str]]  # By field, then by value.


def make_labels(comparison: Comparison) -> Labels:
    """Returns the text of each value that the groups have."""
    return {
        name: _label_values(group.values[name] for group in comparison.groups)
        for name in comparison.fields
    }


def _label_values(values: Iterable[Any]) -> dict[Any, str]:
    """Long paths lose their common parent directory."""
    labels = {value: _format_value(value) for value in values}
    if long_paths := [v for v in labels if isinstance(v, str) and len(v) > MAX_PATH_LENGTH]:
        parents = [PurePath(path).parent.parts for path in long_paths]
        levels = zip(*parents, strict=False)
        depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        shortened = labels | {path: "/".join(PurePath(path).parts[depth:]) for path in long_paths}
        if depth and len(set(shortened.values())) == len(labels):
            return shortened
    return labels


def _format_value(value: Any) -> str:
    if value is None:
        return "n/a"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value) or "none"
