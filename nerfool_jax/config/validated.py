"""Pytrees whose constructor arguments are validated by the constraints of the config's fields."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

from nerfool_jax.config import rules
from nerfool_jax.errors import UserError

# The NumPy dtype kinds that each field type accepts. An integer is valid for a float field.
DTYPE_KINDS = {bool: "b", int: "iu", float: "iuf", str: "U"}


def declare_field(section: type, name: str, *, static: bool = False, required: bool = False) -> Any:
    """Returns a `ValidatedNode` field with the constraints and default of a config field.

    Args:
        section: The config dataclass, such as `AttackConfig`.
        name: The field of `section`.
        static: Whether the value is pytree metadata, so that changing it recompiles.
        required: Whether to omit the default.
    """
    (source,) = (field for field in dataclasses.fields(section) if field.name == name)
    metadata = {"pytree_node": not static, "config_field": source}
    return dataclasses.field(
        default=dataclasses.MISSING if required else source.default, metadata=metadata
    )


@dataclass_transform(field_specifiers=(dataclasses.field,))
class ValidatedNode:
    """Like `flax.struct.PyTreeNode`, whose `field` it accepts, but it can validate on construction.

    JAX unflattens pytrees with placeholders such as `0` and `object()` for leaves, so unflattening
    bypasses `__init__`.
    """

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))  # type: ignore[arg-type]
        static_names = [f.name for f in fields if not f.metadata.get("pytree_node", True)]
        child_names = [f.name for f in fields if f.name not in static_names]

        def flatten_node(node: Any) -> tuple[Any, Any]:
            children = [(jax.tree_util.GetAttrKey(n), getattr(node, n)) for n in child_names]
            return children, tuple(getattr(node, name) for name in static_names)

        def unflatten_node(static_values: Any, children: Any) -> Any:
            node = object.__new__(cls)
            vars(node).update(
                zip([*static_names, *child_names], [*static_values, *children], strict=True)
            )
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_node, unflatten_node)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            if config_field := field.metadata.get("config_field"):
                name = f"{type(self).__name__}'s {field.name}"
                _check_argument(name, config_field, getattr(self, field.name))

    def replace(self, **changes: Any) -> Self:
        """Returns a validated copy with `changes` applied."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def list_concrete_values(value: Any) -> list[Any]:
    """Returns the elements of a scalar or array, or an empty list for a tracer."""
    return [] if isinstance(value, jax.core.Tracer) else np.ravel(value).tolist()


def _check_argument(name: str, field: dataclasses.Field, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        return
    expected_type = type(field.default)
    if np.asarray(value).dtype.kind not in DTYPE_KINDS[expected_type]:
        hint = f" {rules.EPSILON_HINT}" if field.type is rules.Epsilon else ""
        raise UserError(
            f"{name} must be of type {expected_type.__name__}, not {value!r:.40}.{hint}"
        )
    for element in list_concrete_values(value):
        rules.check_field_value(name, field, element)
