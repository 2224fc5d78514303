"""NumPy's searches for one number, as device functions, so that their reads are checked and traced."""

from collections.abc import Callable, Sequence

import numpy as np
from numba import float64, types, uint64


def _search_left(a: np.ndarray, v: float, side: str = "left") -> int:
    low, high = 0, len(a)
    while low < high:
        middle = (low + high) >> 1
        value = a[uint64(middle)]
        if value < v or (v != v and value == value):  # NaN sorts last.
            low = middle + 1
        else:
            high = middle
    return low


def _search_right(a: np.ndarray, v: float, side: str = "right") -> int:
    low, high = 0, len(a)
    while low < high:
        middle = (low + high) >> 1
        if a[uint64(middle)] <= v or v != v:
            low = middle + 1
        else:
            high = middle
    return low


def _interp(x: float, xp: np.ndarray, fp: np.ndarray) -> float:
    if len(xp) != len(fp) or len(xp) == 0:
        raise ValueError("np.interp needs xp and fp of one length, and not empty")
    if x != x:
        return float64(x)
    right = _search_right(xp, x)
    if right == 0 or right == len(xp):
        return float64(fp[max(right - 1, 0)])
    start, low = float64(xp[right - 1]), float64(fp[right - 1])
    return low if x == start else (fp[right] - low) / (xp[right] - start) * (x - start) + low


def stand_in(function: object, args: Sequence[types.Type], kws: dict[str, types.Type]) -> Callable | None:
    """The device function for a call of one of NumPy's. None leaves the call to numba."""

    def is_real(kind: types.Type, ndim: int) -> bool:
        is_number = isinstance(getattr(kind, "dtype", kind), types.Integer | types.Float)
        return is_number and getattr(kind, "ndim", 0) == ndim

    if function is np.interp and len(args) == 3 and all(map(is_real, args, (0, 1, 1))):
        return _interp
    if function is np.searchsorted and len(args) >= 2 and all(map(is_real, args, (1, 0))):
        side = args[2] if len(args) > 2 else kws.get("side", types.literal("left"))
        return {"left": _search_left, "right": _search_right}.get(getattr(side, "literal_value", ""))
    return None
