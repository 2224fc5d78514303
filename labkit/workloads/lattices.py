"""Labelled samples, and functions that are known only at the knots of a lattice."""

import torch
from torch import Tensor

LOSS_NAMES = ("symmetric", "too high is costly", "too low is costly", "small errors are free")
LABEL_MIXES = ("even", "mostly one", "all one")


def loss_lattices(count: int = 17) -> tuple[Tensor, Tensor]:
    """`(4, count)` knots and values: the cost of an error, for each of `LOSS_NAMES`. Knots crowd near 0."""
    even = torch.linspace(-1, 1, count)
    knots = torch.stack([2 * even.sign() * even.abs() ** power for power in (1.3, 1.9, 1.6, 1.1)])
    costs = (
        (knots[0] ** 2 + 0.04).sqrt() - 0.2,
        torch.maximum(1.9 * knots[1], -0.1 * knots[1]),
        torch.maximum(0.1 * knots[2], -1.9 * knots[2]),
        (knots[3].abs() - 0.4).relu() ** 1.5,
    )
    return knots, torch.stack(costs)


def random_lattices(labels: int, count: int) -> tuple[Tensor, Tensor]:
    """`(labels, count)` uneven knots that rise through about -2 to 2, and a wave's values on each row."""
    knots = (torch.rand(labels, count) + 0.5).cumsum(1) * 4 / count - 2
    return knots, torch.sin(knots * (1 + torch.rand(labels, 1)))


def random_labels(samples: int, count: int, mix: str = "even") -> Tensor:
    """Labels below `count`. With "mostly one", 99 in 100 are then set to 0; with "all one", all are."""
    if mix not in LABEL_MIXES:
        raise ValueError(f"mix must be one of {LABEL_MIXES}, but is {mix!r}.")
    kept = (1, 0.01, 0)[LABEL_MIXES.index(mix)]
    return torch.randint(count, (samples,)) * (torch.rand(samples) < kept)


def features_of(position: Tensor, labels: Tensor) -> Tensor:
    """`(N, 5)` inputs for a model: the position, then the label, one-hot."""
    return torch.cat([position[:, None], torch.eye(len(LOSS_NAMES))[labels]], dim=1)


def noisy_wave(samples: int) -> tuple[Tensor, Tensor, Tensor]:
    """Features, labels and targets. The target is one noisy sine of the position, whatever the label."""
    position, labels = 4 * torch.rand(samples) - 2, torch.randint(len(LOSS_NAMES), (samples,))
    return features_of(position, labels), labels, torch.sin(1.5 * position) + 0.3 * torch.randn(samples)
