"""Reads, replaces and builds nested config dataclasses by dotted field name."""

import dataclasses
import difflib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from nerfool_jax.config import rules
from nerfool_jax.errors import UserError


def flatten_section(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, Any]]:
    """Yields (`prefix` + dotted name, field, value) per setting of a dataclass or its instance."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if _is_section(field):
            yield from flatten_section(value, f"{prefix}{field.name}.")
        elif field.metadata:
            yield prefix + field.name, field, value


def is_function_field(field: dataclasses.Field) -> bool:
    """Whether `field` holds a function, which a config file can set but a flag cannot."""
    return field.type is rules.OptionalFunction


def replace_fields(section: Any, settings: Mapping[str, Any]) -> Any:
    """Returns a copy of `section` with {dotted name: value} applied, validated once at the end."""
    changes: dict[str, Any] = {}
    nested_changes = defaultdict[str, dict[str, Any]](dict)
    for dotted_name, value in settings.items():
        name, separator, nested_name = dotted_name.partition(".")
        (nested_changes[name] if separator else changes)[nested_name or name] = value
    for name, values in nested_changes.items():
        changes[name] = replace_fields(getattr(section, name), values)
    return dataclasses.replace(section, **changes)


def normalize_settings(root_type: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns {dotted name: value} for a user's flat or nested `settings`."""
    field_names, result = [name for name, _, _ in flatten_section(root_type)], dict[str, Any]()
    for name, value in settings.items():
        if isinstance(value, Mapping):
            result |= normalize_settings(root_type, {f"{name}.{k}": v for k, v in value.items()})
            continue
        check_field_name(name, field_names)
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        result[name] = tuple(value) if isinstance(value, list) else value
    return result


def clear_size_for_factor(settings: dict[str, Any]) -> dict[str, Any]:
    """Adds an empty `scene.size` to a `scene.factor`, over which the size would take precedence."""
    return {"scene.size": ()} | settings if "scene.factor" in settings else settings


def build_section(root_type: type, settings: ConfigDict | Mapping[str, Any]) -> Any:
    """Instantiates `root_type` from nested `settings`. Lists become tuples."""
    field_names = [name for name, _, _ in flatten_section(root_type)]

    def build_nested(section_type: type, section_settings: Any, prefix: str) -> Any:
        fields = dataclasses.fields(section_type)
        nested_types = {field.name: type(field.default) for field in fields if _is_section(field)}
        values = {}
        for name, value in section_settings.items():
            if name in nested_types and isinstance(value, ConfigDict | Mapping):
                values[name] = build_nested(nested_types[name], value, f"{prefix}{name}.")
            else:
                check_field_name(prefix + name, field_names)
                values[name] = tuple(value) if isinstance(value, list) else value
        return section_type(**values)

    return build_nested(root_type, settings, "")


def check_field_name(name: str, field_names: Collection[str]) -> None:
    """Raises a `UserError` that suggests the closest match unless `name` is in `field_names`."""
    if name not in field_names:
        matches = [candidate for candidate in field_names if candidate.endswith(f".{name}")]
        matches += difflib.get_close_matches(name, field_names, n=1)
        hint = f"Did you mean {matches[0]}?" if matches else "--help lists the fields."
        raise UserError(f"There is no config field {name}. {hint}")


def _is_section(field: dataclasses.Field) -> bool:
    return dataclasses.is_dataclass(field.default)
