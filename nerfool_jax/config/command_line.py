"""Formats the command line that reproduces a config."""

import functools
import operator
import shlex

from nerfool_jax.config.ineffective import find_ineffective_fields, find_unread_fields
from nerfool_jax.config.presets import start_from
from nerfool_jax.config.schema import Config, iterate_fields
from nerfool_jax.config.traversal import is_function_field


def format_command_line(command: str, config: Config) -> str:
    """Returns `nerfool COMMAND --config NAME`, with a flag per field that differs from NAME's."""
    name, settings = config.origin or ("demo", start_from("demo").to_dict())
    unused_fields = find_ineffective_fields(config) | find_unread_fields(config, command)
    changes = {
        field: value
        for field, definition, value in iterate_fields(config)
        if not is_function_field(definition)
        and field not in unused_fields
        and value != functools.reduce(operator.getitem, field.split("."), settings)
    }
    if "scene.factor" in changes and config.scene.size:  # The factor flag alone clears the size.
        changes["scene.size"] = config.scene.size
    flags = (f"--config.{field}={value}" for field, value in changes.items())
    return shlex.join(["nerfool", command, "--config", name, *flags])
