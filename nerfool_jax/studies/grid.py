"""Parses `--grid FIELD=A,B`, and expands a grid into validated configs. It does not import JAX."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nerfool_jax.config import Config, defaults, replace_fields
from nerfool_jax.config.flags import read_config
from nerfool_jax.config.ineffective import (
    find_ineffective_fields,
    find_unread_fields,
    reject_ineffective_fields,
)
from nerfool_jax.config.overrides import FIELDS, apply_overrides, parse_overrides
from nerfool_jax.config.traversal import check_field_name, clear_size_for_factor, normalize_settings
from nerfool_jax.errors import UserError

MAX_POINT_COUNT = 10_000
RESERVED_FIELDS = {
    "output_dir": "all runs share one directory",
    "metrics": "one run can hold every metric",
}
# Quotes are special only around a whole value, so a path may contain apostrophes and brackets.
TEXT_VALUE = re.compile(r""" *(?:"([^"]*)"|'([^']*)'|([^,]*?)) *,""")
LITERAL_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.S)

Grid = Mapping[str, Iterable[Any]]  # Values by dotted field name.


@dataclass(frozen=True)
class GridPoint:
    """One value per swept field, and the config with those values."""

    values: dict[str, Any]
    config: Config

    def __str__(self) -> str:
        return format_settings(self.values)


def format_settings(values: Mapping[str, Any]) -> str:
    """Returns `FIELD=VALUE, ...`."""
    return ", ".join(f"{name}={value}" for name, value in values.items())


def load_grid(
    config_name: str, overrides: Sequence[str], grid_flags: Sequence[str]
) -> tuple[Config, dict[str, list[Any]]]:
    """Returns the config at the first grid point, and the grid of the `FIELD=A,B` flags.

    The config file runs once. Running it for each point would define a custom model's class anew,
    and so compile the attack again.
    """
    texts: dict[str, list[str]] = {}
    for flag in grid_flags:
        name, separator, text = flag.partition("=")
        if not separator:
            raise UserError(f"--grid {flag!r:.80} is not FIELD=A,B. Example: --grid seed=0,1,2")
        check_field_name(name := name.removeprefix("config."), FIELDS)
        texts.setdefault(name, []).extend(_split_values(name, text))
    _check_point_count(texts)
    grid = {name: [_parse_value(name, text) for text in texts[name]] for name in texts}
    fixed_fields = parse_overrides(overrides).keys()
    for name in sorted(fixed_fields & grid.keys()):
        raise UserError(f"{name} is set by both --grid and --config.{name}. Remove one of them.")
    _check_resolution_fields(grid, fixed_fields)
    # The file and the flags need not be a valid config without the swept fields.
    first_flags = [f"--config.{name}={values[0]}" for name, values in texts.items()]
    config, unused_fields = read_config(config_name, [*overrides, *first_flags], "attack")
    configs = [point.config for point in expand_grid(config, grid)]
    partly_used_fields = find_ineffective_fields(config).keys() - _find_unused_fields(configs)
    names = unused_fields.keys() - partly_used_fields
    reject_ineffective_fields({name: unused_fields[name] for name in names})
    return config, grid


def expand_grid(config: Config, grid: Grid) -> list[GridPoint]:
    """Returns the Cartesian product of `grid`, in which the last field varies fastest."""
    axes = {name: _normalize_axis(name, values) for name, values in grid.items()}
    if not axes:
        raise UserError("The grid is empty. Give at least one field, such as seed.")
    _check_point_count(axes)
    _check_resolution_fields(axes, ())
    points = []
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        try:
            points.append(GridPoint(values, replace_fields(config, clear_size_for_factor(values))))
        except UserError as error:
            raise UserError(f"At {format_settings(values):.200}: {error}") from error
    unused_fields = _find_unused_fields([point.config for point in points])
    unused_fields |= find_unread_fields(config, "attack")
    reject_ineffective_fields({name: unused_fields[name] for name in unused_fields.keys() & axes})
    return points


def _find_unused_fields(configs: Sequence[Config]) -> dict[str, str]:
    """Returns {dotted name: reason} for the fields that have no effect in any of `configs`."""
    first, *others = map(find_ineffective_fields, configs)
    return {name: reason for name, reason in first.items() if all(name in o for o in others)}


def _split_values(name: str, text: str) -> list[str]:
    """Splits `text` at the commas outside quotes and, unless the field is a string, brackets."""
    if isinstance(FIELDS[name].default, str):
        if os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (These never raise.)
            return [text]
        matches = list(TEXT_VALUE.finditer(f"{text},"))
        values = ["".join(match.groups("")) for match in matches]
        has_empty_value = any(match[3] == "" for match in matches)
    else:
        values, depth = [""], 0
        for token in LITERAL_TOKEN.findall(text):
            depth += (token in ("(", "[")) - (token in (")", "]"))
            if token == "," and not depth:
                values.append("")
            else:
                values[-1] += token
        values = [value.strip() for value in values]
        has_empty_value = not all(values)
    if has_empty_value:
        raise UserError(
            f'--grid {name}={text:.200} has an empty value. Remove the extra comma, or write "" '
            "for an empty string and () for an empty tuple."
        )
    return values


def _parse_value(name: str, text: str) -> Any:
    """Parses as `--config.NAME=TEXT` does, so that both give a run the same fingerprint."""
    settings = defaults()
    apply_overrides(settings, parse_overrides([f"--config.{name}={text}"]))
    return settings[name]


def _normalize_axis(name: str, values: Iterable[Any]) -> list[Any]:
    check_field_name(name, FIELDS)
    if name in RESERVED_FIELDS:
        raise UserError(f"{name} cannot be swept: {RESERVED_FIELDS[name]}. Set it once.")
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise UserError(f"The grid's {name} must be a list of values, not {values!r:.80}.")
    values = list(itertools.islice(values, MAX_POINT_COUNT + 1))
    _check_point_count({name: values})
    is_float = isinstance(FIELDS[name].default, float)
    axis = []
    for value in values:
        value = normalize_settings(Config, {name: value})[name]
        value = value.item() if getattr(value, "shape", None) == () else value  # Of NumPy.
        value = float(value) if is_float and type(value) is int else value  # As a flag gives it.
        if value in axis:
            raise UserError(f"The grid lists {name}={value!r:.200} twice. Remove one.")
        axis.append(value)
    if not axis:
        raise UserError(f"The grid has no value for {name}. Give at least one.")
    return axis


def _check_point_count(axes: Mapping[str, Sequence[Any]]) -> None:
    if math.prod(map(len, axes.values())) > MAX_POINT_COUNT:
        raise UserError(f"The grid has more than {MAX_POINT_COUNT:,} points. Give fewer values.")


def _check_resolution_fields(grid: Grid, fixed_fields: Iterable[str]) -> None:
    fields = {"scene.size", "scene.factor"}
    if fields & grid.keys() and fields <= {*grid, *fixed_fields}:
        raise UserError("scene.size takes precedence over scene.factor. Give only one of them.")
