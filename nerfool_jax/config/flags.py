"""Loads a validated `Config` from `--config FILE[:VARIANT]` and `--config.FIELD=VALUE`."""

import dataclasses
import runpy
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from nerfool_jax.config import Config, defaults, iterate_fields, list_shipped_configs, rules
from nerfool_jax.config.ineffective import (
    find_ineffective_fields,
    find_unread_fields,
    reject_ineffective_fields,
)
from nerfool_jax.config.overrides import FIELDS, apply_overrides, parse_overrides
from nerfool_jax.config.presets import Preset
from nerfool_jax.config.traversal import clear_size_for_factor, normalize_settings
from nerfool_jax.errors import UserError

Overrides = Mapping[str, Any] | Sequence[str]


def load_config(name: str, overrides: Overrides = (), command: str | None = None) -> Config:
    """Reads a config as the command line does, and rejects a setting that has no effect.

    Args:
        name: A file or a shipped config's bare name, with any variant after a colon.
        overrides: A dict such as {"attack.epsilon": 16}, or flags such as
            ["--config.attack.epsilon=16"].
        command: If given, flags that this command does not read are rejected too.
    """
    config, ineffective_fields = read_config(name, overrides, command)
    reject_ineffective_fields(ineffective_fields)
    return config


def read_config(
    name: str, overrides: Overrides, command: str | None = None
) -> tuple[Config, dict[str, str]]:
    """Returns the config, and {dotted name: reason} for user-set fields without effect.

    Arguments are as for `load_config`. A file's setting is not reported if only a flag makes it
    ineffective, as `attack.optimizer=fgsm` does to `attack.steps`.
    """
    settings, file_fields = _run_config_file(name)
    file_settings = ConfigDict(settings.to_dict())
    if isinstance(overrides, Mapping):
        flag_values = normalize_settings(Config, overrides)
        with settings.ignore_type():  # `Config` checks the types, with better messages.
            settings.update_from_flattened_dict(clear_size_for_factor(flag_values))
    else:
        apply_overrides(settings, flag_values := parse_overrides(overrides))
    config = Config.from_dict(settings)
    user_fields = {*flag_values, *(file_fields & find_ineffective_fields(file_settings).keys())}
    fields = {
        f: reason for f, reason in find_ineffective_fields(config).items() if f in user_fields
    }
    is_size_inherited = config.scene.size and "scene.size" not in {*file_fields, *flag_values}
    if is_size_inherited and "scene.factor" in file_fields:
        fields["scene.factor"] = f"scene.size={config.scene.size} takes precedence unless it is ()"
    if command:
        fields |= {
            f: reason
            for f, reason in find_unread_fields(config, command).items()
            if f in flag_values
        }
    return dataclasses.replace(config, origin=(name, file_settings.to_dict())), fields


def describe_fields() -> str:
    """Returns one `--help` line per field: its flag, default and help text."""
    return "\n".join(
        f"  {f'--config.{name}={default!r}':<41} {field.metadata['meaning']}"
        for name, field, default in iterate_fields()
    )


def _run_config_file(name: str) -> tuple[ConfigDict, set[str]]:
    """Returns the defaults updated by the file's `get_config`, and the fields that the user set."""
    path, colon, variant = name.rpartition(":")
    if not colon or variant.endswith(".py"):  # A Windows drive has a colon too.
        path, variant = name, ""
    file = Path(path).expanduser()
    if not file.is_file():
        if path not in list_shipped_configs():
            raise UserError(
                f"--config: {path} is neither a file nor a shipped config "
                f"({', '.join(list_shipped_configs())})."
            )
        file = list_shipped_configs()[path]
    settings, directory, initial_modules = defaults(), str(file.resolve().parent), set(sys.modules)
    sys.path.append(directory)  # For sibling modules; last, so that they shadow no package.
    try:
        get_config = runpy.run_path(str(file))["get_config"]
        result = get_config(variant) if variant else get_config()
        settings.update(result)
    except UserError:
        raise
    except Exception as error:  # User code can raise anything.
        frames = traceback.extract_tb(error.__traceback__)
        line_suffix = "".join(
            [f", line {f.lineno}" for f in frames if f.filename == str(file)][-1:]
        )
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        hint = f"\n{rules.EPSILON_HINT}" * ("'epsilon" in cause)
        raise UserError(f"--config: {file}{line_suffix} failed to load. {cause}{hint}") from error
    finally:
        sys.path.remove(directory)
        for module in (
            sys.modules.keys() - initial_modules
        ):  # Another config may reuse a module name.
            if Path(getattr(sys.modules[module], "__file__", None) or "").parent == Path(directory):
                del sys.modules[module]
    if file.resolve() in map(Path.resolve, list_shipped_configs().values()):
        return settings, set()
    base: Any = result.base if isinstance(result, Preset) else defaults()
    return settings, {field for field in FIELDS if settings[field] != base[field]}
