"""Valid ranges of a network's dataclass fields, declared with `field(metadata=...)`.

Without them, a corrupt model.json could take hours to trace, or fail in the middle of a run.
"""

import dataclasses
import numbers
from typing import Any, NamedTuple

MAX_SIZE = 4096
METADATA_KEY = "range"


class FieldRange(NamedTuple):
    """An inclusive range. The defaults apply to a field that declares none."""

    minimum: int = 1
    maximum: int = MAX_SIZE
    is_integer: bool = True

    def contains(self, value: Any) -> bool:
        """Returns whether `value` is a number of the required type within the range."""
        number_type: Any = numbers.Integral if self.is_integer else numbers.Real
        return isinstance(value, number_type) and self.minimum <= value <= self.maximum

    def __str__(self) -> str:
        description = "an integer" if self.is_integer else "a number"
        return f"{description} from {self.minimum} to {self.maximum}"


NON_NEGATIVE = {METADATA_KEY: FieldRange(minimum=0)}
LAYER_COUNT = {METADATA_KEY: FieldRange(maximum=128)}
UNIT_INTERVAL = {METADATA_KEY: FieldRange(0, 1, is_integer=False)}  # Includes booleans.


def get_field_range(field: dataclasses.Field) -> FieldRange:
    """Returns the range that `field` declares, or the default range."""
    return field.metadata.get(METADATA_KEY, FieldRange())
