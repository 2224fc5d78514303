"""Associative recall, the task of lesson 11: each token asks for the digit that another token holds."""

from typing import NamedTuple

import torch
from torch import Tensor

from labkit.batching import offsets_from_lengths

NAMES, DIGITS, SHORTEST = 16, 10, 4
# A token is three ids in one vocabulary: its name, its digit and the name that it asks about.
VOCABULARY = NAMES + DIGITS + NAMES


class Puzzles(NamedTuple):
    """Sequences laid end to end: `ids` is (tokens, 3), and `answers` has a digit for each token."""

    ids: Tensor
    offsets: Tensor
    answers: Tensor


def draw(count: int, length: int | None = None) -> Puzzles:
    """`count` new sequences, of 4 to 16 tokens unless `length` is given. No name occurs twice in one.

    >>> from labkit.lessons import recall
    >>> recall.draw(2, length=5).offsets.tolist()
    [0, 5, 10]
    """
    lengths = torch.full((count,), length) if length else torch.randint(SHORTEST, NAMES + 1, (count,))
    names, digits = torch.rand(count, NAMES).argsort(1), torch.randint(DIGITS, (count, NAMES))
    asked = (torch.rand(count, NAMES) * lengths[:, None]).long()
    ids = torch.stack([names, NAMES + digits, NAMES + DIGITS + names.gather(1, asked)], 2)
    present = torch.arange(NAMES) < lengths[:, None]
    return Puzzles(ids[present], offsets_from_lengths(lengths), digits.gather(1, asked)[present])


def spelled(ids: Tensor) -> list[tuple[str, str]]:
    """What each token holds and what it asks, as in ("c=7", "f?")."""
    return [
        (f"{chr(ord('a') + name)}={digit - NAMES}", f"{chr(ord('a') + asks - NAMES - DIGITS)}?")
        for name, digit, asks in ids.tolist()
    ]
