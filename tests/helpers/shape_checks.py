"""Checks the package's jaxtyping annotations at run time: shapes and dtype kinds only.

`Float[Array, "rays 3"]` accepts any object with a matching `shape` and `dtype`, such as a NumPy
array, a tracer or a `jax.ShapeDtypeStruct`. Other values, such as Python scalars and pytree
placeholders, are not checked. A record (a dataclass) is checked when it is an annotated argument
or result, and not on construction, because JAX also constructs records of stacked leaves.
"""

import dataclasses
import functools
import inspect
import typing
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Sequence

import jax
import jaxtyping
from jaxtyping import AbstractArray, TypeCheckError, jaxtyped


def install_shape_checks(package):
    """Applies `check_shapes` to every function of the modules of `package` imported from now on."""

    def apply_typechecker(*args, typechecker=None):
        if args:
            return jaxtyped(*args, typechecker=typechecker)
        return typechecker or jaxtyped(typechecker=None)

    # The hook decorates with `jaxtyping.jaxtyped(typechecker=...)`, which evaluates annotations
    # at definition time and so raises NameError on Python 3.14's unquoted forward references.
    jaxtyping.jaxtyped = apply_typechecker
    jaxtyping.install_import_hook(package, f"{__name__}.check_shapes")


def check_shapes(function):
    """Returns `function` with its arguments and result checked, if they may hold arrays."""
    if not inspect.isfunction(function):
        return function
    if not any(map(_may_hold_arrays, get_annotations(function, format=Format.FORWARDREF).values())):
        return function
    call_checked = functools.partial(
        _call_checked, function, _make_signature_getter(function), set()
    )

    # Refers to no global, since a custom model's fingerprint would include that global's source.
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        __tracebackhide__ = True
        return call_checked(args, kwargs)

    return wrapper


def _make_signature_getter(function):
    """Defers evaluation to the first call, when forward references resolve."""
    return functools.cache(lambda: inspect.signature(function, annotation_format=Format.FORWARDREF))


def _may_hold_arrays(annotation):
    if isinstance(annotation, ForwardRef | typing.TypeAliasType):
        return True
    if _is_array_annotation(annotation) or dataclasses.is_dataclass(annotation):
        return True
    return any(map(_may_hold_arrays, typing.get_args(annotation)))


def _is_array_annotation(annotation):
    return isinstance(annotation, type) and issubclass(annotation, AbstractArray)


def _call_checked(function, get_signature, passed_keys, args, kwargs):
    """Checks each combination of argument shapes once: a check costs more than most calls."""
    __tracebackhide__ = True
    key = tuple(map(_describe_shapes, (*args, *kwargs.values())))
    if key in passed_keys:
        return function(*args, **kwargs)
    signature = get_signature()
    with jaxtyped("context"):  # The scope of the axis names.
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                _raise_mismatch(function, _find_mismatch(name, value, parameter.annotation))
        result = function(*args, **kwargs)
        _raise_mismatch(function, _find_mismatch("result", result, signature.return_annotation))
    passed_keys.add(key)
    return result


def _describe_shapes(value):
    if _is_array(value):
        return tuple(value.shape), value.dtype
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return tuple(field.shape for field in vars(value).values() if _is_array(field))
    return type(value)


def _raise_mismatch(function, mismatch):
    __tracebackhide__ = True
    if mismatch:
        raise TypeCheckError(f"{function.__module__}.{function.__qualname__}: {mismatch}")


def _find_mismatch(name, value, annotation):
    """Returns a description of how `value` contradicts `annotation`, or None."""
    if isinstance(annotation, typing.TypeAliasType):
        return _find_mismatch(name, value, annotation.__value__)
    if _is_array_annotation(annotation):
        return _find_array_mismatch(name, value, annotation)
    if dataclasses.is_dataclass(annotation) and type(value) is annotation:
        return _find_record_mismatch(name, value)
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Union:
        if _is_array(value):
            members = [member for member in members if _is_array_annotation(member)]
            mismatches = [_find_array_mismatch(name, value, member) for member in members]
            return mismatches[0] if mismatches and all(mismatches) else None
        return _get_first(_find_mismatch(name, value, member) for member in members)
    if origin in (tuple, list, Sequence) and members and isinstance(value, tuple | list):
        if origin is not tuple or members[-1] is ...:
            members = members[:1] * len(value)
        return _get_first(
            _find_mismatch(f"{name}[{index}]", item, member)
            for index, (item, member) in enumerate(zip(value, members, strict=False))
        )
    return None


def _find_array_mismatch(name, value, annotation):
    # float0 is the dtype of an integer or boolean array's cotangent.
    if not _is_array(value) or value.dtype == jax.dtypes.float0:
        return None
    if isinstance(value, _accept_any_array_type(annotation)):
        return None
    expected = f'{annotation.dtype.__name__}["{annotation.dim_str}"]'
    return (
        f"{name} has shape {tuple(value.shape)} and dtype {value.dtype}, which contradicts "
        f"{expected} or an earlier use of its axis names."
    )


@functools.cache
def _accept_any_array_type(annotation):
    return annotation.dtype[typing.Any, annotation.dim_str]


def _find_record_mismatch(name, record):
    with jaxtyped("context"):  # A record's axis names are independent of the function's.
        return _get_first(
            _find_mismatch(f"{name}.{field}", getattr(record, field, None), annotation)
            for field, annotation in _get_array_fields(type(record)).items()
        )


@functools.cache
def _get_array_fields(record_type):
    annotations = {}
    for base in reversed(record_type.__mro__):
        annotations |= get_annotations(base, format=Format.FORWARDREF)
    return {name: value for name, value in annotations.items() if _may_hold_arrays(value)}


def _is_array(value):
    return isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "dtype")


def _get_first(mismatches):
    return next(filter(None, mismatches), None)
