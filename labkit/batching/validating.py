"""Checks on the plain Python arguments of the batching functions."""

import operator
from typing import SupportsIndex


def require_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function or a module, but got {type(value).__name__}.")


def whole_number(name: str, value: object, minimum: int) -> int:
    """`value` as an int. A float that is a whole number passes, so that a budget can be written 1e9."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be a whole number, but got {value!r}.")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {number}.")
    return number


def require_randomness(randomness: str) -> None:
    if randomness not in ("error", "same", "different"):
        raise ValueError(f'randomness must be "error", "same" or "different", but got {randomness!r}.')
