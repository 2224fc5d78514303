"""Generating a kernel's derivatives, as plain numba.cuda source. `labkit.op` is the way in for users."""

from labkit.derivatives.generating import Derivative, Request, forward_mode, reverse_mode
from labkit.derivatives.launches import Buffer, Launch
from labkit.derivatives.program import Kind

__all__ = ["Buffer", "Derivative", "Kind", "Launch", "Request", "forward_mode", "reverse_mode"]
