"""Applies `--config.FIELD=VALUE` flags to a `ConfigDict`."""

import re
from collections.abc import Sequence
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

from nerfool_jax.config import rules
from nerfool_jax.config.schema import iterate_fields
from nerfool_jax.config.traversal import check_field_name, is_function_field
from nerfool_jax.errors import UserError

FIELDS = {name: field for name, field, _ in iterate_fields()}


def parse_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Returns {dotted name: value as text}. The last flag for a field wins."""
    overrides, remaining = {}, iter(arguments)
    for argument in remaining:
        flag, equals, text = argument.partition("=")
        name = _get_field_name(flag, argument)
        if flag.startswith("--noconfig."):
            text = "False"
        elif not equals:
            text = "True" if type(FIELDS[name].default) is bool else next(remaining, "--")
            if text.startswith("--"):
                raise UserError(f"{flag} has no value. Give it as {flag}=VALUE.")
        overrides[name] = _normalize_value(name, text)
    return overrides


def apply_overrides(settings: ConfigDict, overrides: dict[str, str]) -> None:
    """Parses each {dotted name: text} by its field's type and sets it in `settings`."""
    argv = ["nerfool", *(f"--config.{name}={text}" for name, text in overrides.items())]
    values = flags.FlagValues()
    try:
        config_flags.DEFINE_config_dict("config", settings, flag_values=values, sys_argv=argv)
        values(argv)
    except flags.Error as error:
        raise UserError(f"{error}. See --help.") from error
    if "scene.factor" in overrides and "scene.size" not in overrides:
        settings.scene.size = ()  # Otherwise the file's size would take precedence over the flag.


def _get_field_name(flag: str, argument: str) -> str:
    if flag.startswith(("--config.", "--noconfig.")):
        name = flag.partition(".")[2]
        check_field_name(name, FIELDS)
        if is_function_field(FIELDS[name]):
            raise UserError(f"{name} is a function, so set it in a config file, not by a flag.")
        return name
    if not flag.startswith("--"):
        raise UserError(f"Unexpected argument {argument!r}. Set fields as --config.FIELD=VALUE.")
    suffix = f".{flag[2:].replace('-', '_')}"
    matches = [f"--config.{name}" for name in FIELDS if f".{name}".endswith(suffix)]
    hint = f"Did you mean {' or '.join(matches)}?" if matches else "See --help."
    raise UserError(f"There is no flag {flag}. {hint}")


def _normalize_value(name: str, text: str) -> str:
    """Quotes `a,b` as a tuple of strings, and rejects an epsilon written as a fraction."""
    field_type = FIELDS[name].type
    if field_type in (rules.Epsilon, rules.Epsilons) and "/" in text:
        raise UserError(f"{name} is {text!r:.40}, which is not a number. {rules.EPSILON_HINT}")
    if field_type in (rules.WeightNames, rules.MetricNames) and re.match(r"[^(\['\"]", text):
        names = [text] if Path(text).expanduser().exists() else text.split(",")
        return repr(tuple(filter(None, map(str.strip, names))))
    return text
