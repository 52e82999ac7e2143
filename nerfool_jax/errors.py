"""Exceptions for invalid user input."""


class UserError(ValueError):
    """Invalid input. Commands print the message and exit with status 2.

    The message names the file or field, the value, the cause and the remedy.
    """


class SceneTooSmallError(UserError):
    """A valid scene has too few views or pixels. Multi-scene training skips such a scene."""
