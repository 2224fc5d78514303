"""Casts and `math` that wrap, saturate or give NaN where Python's would raise, as a GPU's do."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

_FLOATS = (float, np.floating)


def to_int(value: Any = 0, low: int = -(2**63), high: int = 2**63 - 1) -> int:
    if isinstance(value, _FLOATS):
        return 0 if value != value else int(min(max(float(value), low), high))
    return int(value)


class Cast:
    """Stands in for `numba.int32` or `np.int32`, both as a conversion and as a dtype."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self._limits = np.iinfo(self.dtype) if self.dtype.kind in "iu" else None

    def __call__(self, value: Any) -> Any:
        if self._limits is None:
            return self.dtype.type(value)
        low, high = self._limits.min, self._limits.max
        return self.dtype.type((to_int(value, low, high) - low) % (high - low + 1) + low)


def _device_version(name: str) -> Callable[..., Any]:
    python = getattr(math, name)
    # NumPy's keep float32 and return NaN or infinity. Its floor returns a float, as CUDA's does.
    function = getattr(np, name) if isinstance(getattr(np, name, None), np.ufunc) else None

    def call(*args: Any) -> Any:
        args = tuple(arg if isinstance(arg, np.floating) else np.float64(arg) for arg in args)
        return function(*args) if function else np.result_type(*args).type(python(*args))

    return call


_REAL_FUNCTIONS = (
    "acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc exp exp2 expm1 fabs floor fmod "
    "gamma hypot lgamma log log10 log1p log2 pow sin sinh sqrt tan tanh trunc"
)
DEVICE_MATH = SimpleNamespace(
    **{**vars(math), **{name: _device_version(name) for name in _REAL_FUNCTIONS.split()}}
)
