"""The one exception that rdkv raises for a mistake that the user can mend."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager


class RdkvError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it alone."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise RdkvError(f"unknown {name} {value!r}; choose from {', '.join(map(str, choices))}")


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise RdkvError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_range(name: str, value: object, low: float, high: float, meaning: str) -> None:
    """Require a number in (low, high]."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not low < value <= high:
        raise RdkvError(f"{name} is {meaning} and must lie in ({low:g}, {high:g}], not {value!r}")


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the import of a package that only an extra installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise RdkvError(f"{error.name} is not installed; in rdkv's checkout, run `pip install '.[{extra}]'`") from None
