"""Names for what kernels take. numba ignores them: it compiles for the types that each launch brings."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

# Arrays, on a GPU or the CPU.
Floats: TypeAlias = np.ndarray  # float32 or float64
Stored: TypeAlias = np.ndarray  # Those, or the bits of 16-bit floats: see `storage`.
Integers: TypeAlias = np.ndarray
Flags: TypeAlias = np.ndarray

# A float32 or a float64, whichever the arrays hold. mypy cannot follow numba's promotions.
Real: TypeAlias = Any
Triple: TypeAlias = tuple[Real, Real, Real]
Shape: TypeAlias = tuple[int, ...]
Cell: TypeAlias = tuple[Any, Any, Any]  # z, y and x, in one of numba's integer types.
# A few `Real`s in one SIMD register: see `vectors`.
Lanes: TypeAlias = Any

# The function under `@intrinsic` gives a signature and what emits the call, or None for other types.
Intrinsic: TypeAlias = tuple[object, Callable] | None
Target: TypeAlias = Any  # numba's target context, or numba-cuda's.
