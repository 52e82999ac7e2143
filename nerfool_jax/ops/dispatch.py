"""An op is a plain XLA definition, plus faster implementations that `use_ops` selects among."""

import contextlib
import functools
import os
from collections.abc import Callable

import jax

from nerfool_jax.errors import UserError
from nerfool_jax.runtime.profile import get_profile

OPS_NAMES = ("auto", "xla", "cpu", "gpu", "gpu_fused")
TILE_OPS_NAME = "tile"  # Internal: the ops with which `gpu_fused` traces a kernel's body.
FALLBACK_NAMES = {"gpu_fused": "gpu"}  # Tried before the definition.

# Unlike a global variable, this is part of `jit`'s cache key.
_selected_name = jax.make_user_context(os.environ.get("NERFOOL_OPS") or "auto")


def use_ops(name: str) -> contextlib.AbstractContextManager:
    """Returns a context manager that selects the implementation of every op, in this thread.

    Args:
        name: `xla` for the plain float32 definitions, which support `jax.jvp`; `cpu`; `gpu` for
            mixed precision; `gpu_fused` for that with Pallas kernels; or `auto` for the fastest on
            the default backend. Each of them runs on any backend. The default is the environment
            variable `NERFOOL_OPS`, or `auto`.
    """
    return _selected_name(_check_name(name, "The name given to use_ops"))


def use_internal_ops(name: str) -> contextlib.AbstractContextManager:
    """Like `use_ops`, for a name that users cannot select."""
    return _selected_name(name)


def get_ops_name() -> str:
    """Returns the selected implementation, with `auto` resolved."""
    if (name := _selected_name.value) != TILE_OPS_NAME:
        _check_name(name, "NERFOOL_OPS")
    return get_profile().ops_name if name == "auto" else name


def _check_name(name: str, subject: str) -> str:
    if name not in OPS_NAMES:
        raise UserError(f"{subject} is {name!r:.40}. Use one of {', '.join(OPS_NAMES)}.")
    return name


class Op[**Parameters, Result]:
    """Decorates an op's definition, which runs unless the selected implementation is registered."""

    def __init__(self, definition: Callable[Parameters, Result]) -> None:
        functools.update_wrapper(self, definition)
        self.definition = definition
        self.implementations: dict[str, Callable[Parameters, Result]] = {}

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        name = get_ops_name()
        fallback = self.implementations.get(FALLBACK_NAMES.get(name, name), self.definition)
        return self.implementations.get(name, fallback)(*args, **kwargs)

    def register[Function: Callable](self, *names: str) -> Callable[[Function], Function]:
        """Returns a decorator that makes a function this op's implementation under `names`."""

        def add_implementation(function: Function) -> Function:
            self.implementations |= dict.fromkeys(names, function)
            return function

        return add_implementation
