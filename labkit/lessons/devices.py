"""Where the lessons' sweeps run, and how far they go."""

from collections.abc import Sequence

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def sizes(*anywhere: int, gpu: Sequence[int]) -> list[int]:
    """The sizes for any machine, then on a GPU those that outgrow its cache, which holds up to 50 MB.

    >>> from labkit.lessons.devices import sizes
    >>> sizes(16, 256, gpu=[2**20])[:2]
    [16, 256]
    """
    return [*anywhere, *(gpu if DEVICE == "cuda" else ())]
