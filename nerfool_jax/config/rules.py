"""Constraints on config values, as pydantic types, and the checks that apply them.

Validation never converts a value. Run fingerprints hash the config as JSON, so an `int` given for
a `float` field must stay an `int`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

from annotated_types import Ge, Gt, Interval, Le, MaxLen, MinLen, Predicate
from pydantic import BeforeValidator, ConfigDict, Field, Strict, TypeAdapter, ValidationError

from nerfool_jax.errors import UserError

EPSILON_HINT = "Epsilon is in 8-bit levels (0 to 255): for 8/255, give 8."
# Smaller budgets round to zero in an 8-bit image. Under L2, Adam moves all pixels about equally.
MIN_EPSILONS = {"linf": 1, "l2": 0.5}


def _reject_numpy_scalar(value: Any) -> Any:
    """pydantic accepts any object with `__float__`, but JSON cannot store a `np.float32`."""
    if not isinstance(value, int | float):
        raise ValueError("expected a Python number")
    return value


def _is_split_in_range(split: Split) -> bool:
    _, view_count, test_views, source_views = split
    return max(test_views + source_views) < view_count


# Elements of the tuple-valued fields.
_Number = Annotated[float, BeforeValidator(_reject_numpy_scalar), Field(allow_inf_nan=False)]
_Fraction = Annotated[_Number, Interval(ge=0, le=1)]
_PositiveNumber = Annotated[_Number, Gt(0)]
_Scale = Annotated[_Number, Interval(ge=0.25, le=8)]
_Side = Annotated[int, Ge(1)]
_Name = Annotated[str, MinLen(1)]
_Indices = tuple[Annotated[int, Ge(0)], ...]
_NonEmptyIndices = Annotated[_Indices, MinLen(1)]
_Collection = tuple[_Name, _PositiveNumber, Annotated[_Number, Ge(1)]]
_NetworkOption = tuple[str, bool | Annotated[_Number, Ge(0), Le(1024)]]
_ALLOW_LIST = Strict(False)
_DISTINCT = Predicate(lambda values: len(set(values)) == len(values))

# (scene name, view count, test view indices, source view indices)
Split = tuple[str, int, _NonEmptyIndices, _NonEmptyIndices]

# Field types. Each description completes the error message "FIELD must be ...".
RequiredPath = Annotated[_Name, Field(description="given")]
Epsilon = Annotated[float, Interval(ge=0, le=255), Field(description="from 0 to 255")]
Epsilons = Annotated[
    tuple[Annotated[_Number, Interval(ge=0, le=255)], ...],
    Field(description="numbers from 0 to 255"),
]
DecayRate = Annotated[float, Interval(ge=0, lt=1), Field(description="at least 0 and below 1")]
SampleCount = Annotated[
    Literal[-1] | Annotated[int, Interval(ge=16, le=1024)],
    Field(description="from 16 to 1,024, or -1"),
]
ImageSize = Annotated[
    tuple[_Side, ...],
    Predicate(lambda size: len(size) in (0, 2)),
    Field(description="(height, width) or ()"),
]
WorkingSize = Annotated[
    tuple[_Side, ...], MaxLen(2), Field(description="(height, width), (longer side,) or ()")
]
ScaleRange = Annotated[
    tuple[_Scale, _Scale],
    Predicate(lambda pair: pair[0] <= pair[1]),
    Field(description="two increasing numbers from 0.25 to 8"),
]
Scales = Annotated[
    tuple[_Scale, ...], MinLen(1), _DISTINCT, Field(description="distinct numbers from 0.25 to 8")
]
ViewIndices = Annotated[_Indices, _DISTINCT, Field(description="distinct view indices")]
NearFar = Annotated[
    tuple[_PositiveNumber, ...],
    Predicate(lambda pair: not pair or (len(pair) == 2 and pair[0] <= pair[1])),
    Field(description="two increasing positive numbers, or ()"),
]
Box = Annotated[
    tuple[_Fraction, ...],
    Predicate(lambda box: not box or (len(box) == 4 and box[0] < box[2] and box[1] < box[3])),
    Field(description="(top, left, bottom, right) from 0 to 1, or ()"),
]
WeightNames = Annotated[
    tuple[_Name, ...], _DISTINCT, Field(description="distinct paths or names, like ('a', 'b')")
]
MetricNames = Annotated[
    tuple[Literal["psnr", "ssim", "lpips"], ...],
    MinLen(1),
    Field(description="one or more of ('psnr', 'ssim', 'lpips')"),
]
Splits = Annotated[
    tuple[Annotated[Split, _ALLOW_LIST, Predicate(_is_split_in_range)], ...],
    Field(description="like (('fern', 20, (0, 8), (1, 2, 3)),), with indices below the view count"),
]
Collections = Annotated[
    tuple[Annotated[_Collection, _ALLOW_LIST], ...],
    Field(description="like (('path', weight, factor),), with weights above 0 and factors from 1"),
]
NetworkOptions = Annotated[
    tuple[Annotated[_NetworkOption, _ALLOW_LIST], ...],
    Field(description="like (('depth', 4),), with numbers from 0 to 1,024"),
]
OptionalFunction = Annotated[
    Callable[..., Any] | None, Field(description="a function, set in a config file")
]


def check_field_value(name: str, field: dataclasses.Field, value: Any) -> None:
    """Raises a `UserError` about `name` unless `value` has the type and bounds of `field`."""
    expected_type = type(field.default)
    accepted_types = (float, int) if expected_type is float else (expected_type,)
    if field.default is not None and type(value) not in accepted_types:
        raise UserError(f"{name} must be of type {expected_type.__name__}, not {value!r:.200}.")
    try:
        _make_validator(field).validate_python(value)
    except ValidationError:
        raise UserError(f"{name} must be {_describe_allowed(field)}, not {value!r:.200}.") from None


def check_quantized_budget(name: str, epsilon: float, norm: str) -> None:
    """Raises a `UserError` if a positive `epsilon` would change no pixel of an 8-bit image.

    Args:
        name: The field or argument, for the error message.
        epsilon: The perturbation budget in 8-bit levels.
        norm: "linf" or "l2".
    """
    if 0 < epsilon < MIN_EPSILONS[norm]:
        minimum, levels = MIN_EPSILONS[norm], max(1, round(255 * epsilon))
        raise UserError(
            f"{name} is {epsilon:.3g}, which changes no pixel of an 8-bit image. Epsilon is in "
            f"8-bit levels, from {minimum}: for {epsilon:.3g} of the color range, give {levels}."
        )


@functools.cache
def _make_validator(field: dataclasses.Field) -> TypeAdapter[Any]:
    bounded_type: Any = Annotated[field.type, Field(**field.metadata["bounds"])]
    return TypeAdapter(bounded_type, config=ConfigDict(strict=True, allow_inf_nan=False))


def _describe_allowed(field: dataclasses.Field) -> str:
    match field.metadata["bounds"]:
        case {"ge": minimum, "le": maximum}:
            return f"from {minimum:,} to {maximum:,}"
        case {"ge": minimum}:
            return f"at least {minimum}"
    if get_origin(field.type) is Literal:
        return " or ".join(map(repr, get_args(field.type)))
    return get_args(field.type)[-1].description
