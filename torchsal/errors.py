"""The errors whose message alone tells a user what to change."""

from collections.abc import Callable, Iterable
from typing import Any


class TorchsalError(Exception):
    """Base of every error that torchsal raises on purpose."""


class UsageError(TorchsalError, ValueError):
    """An argument or option is not what was expected."""


class FileError(TorchsalError, OSError):
    """A file cannot be read, fetched or written."""


OnError = Callable[[Any, TorchsalError], None]
"""Told the path or index of each image that failed, and why, so that the work can go on."""


def raise_error(path: object, error: TorchsalError) -> None:
    """Stop at the first failure."""
    raise error from None


def require(condition: bool, message: str) -> None:
    """Refuse an argument that breaks a condition."""
    if not condition:
        raise UsageError(message)


def check_choice(option: str, value: str, choices: Iterable[str]) -> None:
    """Refuse a value that an option does not take."""
    require(value in choices, f"{option} takes {', '.join(choices)}, not {value!r}")


def reason(error: BaseException) -> str:
    """Say in one line why a library call failed."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0]


def printable(text: object) -> str:
    """Escape control characters and undecodable bytes, so that a file name cannot drive a terminal."""
    if str(text).isprintable():
        return str(text)
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
