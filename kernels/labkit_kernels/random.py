"""Random numbers with no state, for kernels: the same `key` and `index` always give the same draw.

Pass the key in as an element of a tensor from `torch.randint`. Then `torch.manual_seed` and `vmap`'s
`randomness` work as usual, and a backward pass sees the draws that its forward pass saw.

The generator is Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", SC '11).
"""

import math

import numpy as np

from labkit_kernels.annotations import Real
from labkit_kernels.compiling import device_function

__all__ = ["normal", "uniform"]

# Each 32-bit word is kept in a uint64: mixed with a signed number, numba would make it a float64.
Word = np.uint64
_MASK, _WIDTH = np.uint64(2**32 - 1), np.uint64(32)
_FACTOR_A, _FACTOR_C = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_LOW_STEP, _HIGH_STEP = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)

# Taylor's series of sin(t pi / 2), which is good to 6e-8 on [-1, 1].
_T1, _T3, _T5, _T7, _T9, _T11 = (
    np.float32((-1) ** (n // 2) * (math.pi / 2) ** n / math.factorial(n)) for n in range(1, 12, 2)
)


@device_function
def _halves(number: int) -> tuple[Word, Word]:
    bits = np.uint64(np.int64(number))
    return bits & _MASK, bits >> _WIDTH


@device_function
def philox(key: int, index: int, stream: int) -> tuple[Word, Word, Word, Word]:
    """The four words for the 128-bit counter whose lower half is `index` and whose upper half is `stream`."""
    low, high = _halves(key)
    a, b = _halves(index)
    c, d = _halves(stream)
    for _ in range(10):
        first, second = _FACTOR_A * a, _FACTOR_C * c
        a, b, c, d = (second >> _WIDTH) ^ b ^ low, second & _MASK, (first >> _WIDTH) ^ d ^ high, first & _MASK
        low, high = (low + _LOW_STEP) & _MASK, (high + _HIGH_STEP) & _MASK
    return a, b, c, d


@device_function
def _leading(word: Word, count: int) -> Real:
    return np.float32(np.int32(word >> np.uint64(32 - count)))


@device_function
def uniform(key: int, index: int) -> Real:
    """A float32 in [0, 1), in steps of 2^-24. `key` and `index` are integers of up to 64 bits."""
    word, _, _, _ = philox(key, index, 0)
    return _leading(word, 24) * np.float32(2.0**-24)


@device_function
def normal(key: int, index: int) -> Real:
    """A standard normal float32, by Box and Muller's method. It is independent of `uniform(key, index)`."""
    _, _, for_radius, for_angle = philox(key, index, 0)
    share = (_leading(for_radius, 31) + np.float32(0.5)) * np.float32(2.0**-31)
    radius = math.sqrt(np.float32(-2) * math.log(share))
    # CUDA's own sine would bring float64 code along, for angles far larger than these.
    t = (_leading(for_angle, 23) + np.float32(0.5)) * np.float32(2.0**-22) - np.float32(1)
    z = t * t
    return np.float32(radius * t * (_T1 + z * (_T3 + z * (_T5 + z * (_T7 + z * (_T9 + z * _T11))))))
