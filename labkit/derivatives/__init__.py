"""Generating a kernel's derivatives, as plain numba.cuda source. `labkit.op` is the way in for users."""

from labkit.derivatives.generating import Derivative, forward_mode, reverse_mode
from labkit.derivatives.program import Kind

__all__ = ["Derivative", "Kind", "forward_mode", "reverse_mode"]
