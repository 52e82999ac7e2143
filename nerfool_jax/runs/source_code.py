"""The source code of a custom model, so that editing it makes a different run.

Unlike a traced program, it does not change with the version of JAX, so a run survives an upgrade.
"""

import ast
import contextlib
import inspect
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LIBRARY_DIRECTORIES = [
    Path(__file__).parents[1],
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
]


def list_source_code(value: Any, visited: set[int] | None = None) -> Iterator[str]:
    """Yields the user's functions and constants that `value` refers to, without comments."""
    visited = set() if visited is None else visited
    if isinstance(value, int | float | str):
        yield repr(value)
    elif id(value) not in visited:
        visited.add(id(value))
        if function := _get_user_function(value):
            with contextlib.suppress(OSError, SyntaxError):  # Typed in a REPL, or within a line.
                yield ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
        for reference in _list_references(function or value):
            yield from list_source_code(reference, visited)


def _get_user_function(value: Any) -> Any:
    function = inspect.unwrap(value) if callable(value) and not inspect.isclass(value) else None
    return (
        function
        if inspect.isfunction(function) and _is_user_file(inspect.getfile(function))
        else None
    )


def _is_user_file(name: str) -> bool:
    is_library = any(map(Path(name).is_relative_to, LIBRARY_DIRECTORIES))
    return not is_library and not name.startswith(("<string>", "<frozen"))


def _list_references(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, property | staticmethod | classmethod):
        return [value.fget if isinstance(value, property) else value.__func__]
    if inspect.isclass(value):
        members = (member for base in value.__mro__ for member in vars(base).values())
        return [
            member for member in members if not isinstance(member, int | float | str | tuple | type)
        ]
    if not (inspect.isfunction(value) and _is_user_file(inspect.getfile(value))):
        return []
    names = sorted(_list_names(value.__code__))
    references = [value.__globals__[name] for name in names if name in value.__globals__]
    modules = [
        m
        for m in references
        if inspect.ismodule(m) and _is_user_file(vars(m).get("__file__") or "<frozen")
    ]
    return references + [vars(m)[name] for m in modules for name in names if name in vars(m)]


def _list_names(code: Any) -> set[str]:
    """Returns the global and attribute names of a code object and of those nested in it."""
    return set(code.co_names).union(*map(_list_names, filter(inspect.iscode, code.co_consts)))
