"""Validates the arguments that the networks share."""

from fastdw.errors import ArgumentError


def check_counts(least: int, **counts: int) -> None:
    for name, value in counts.items():
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise ArgumentError(f"{name} is {value!r}, but must be an int of at least {least}")
