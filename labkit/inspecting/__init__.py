"""What a kernel does to memory and what it compiles to, found with no GPU."""

from labkit.inspecting.inspection import inspect_kernel
from labkit.inspecting.tracing import trace

__all__ = ["inspect_kernel", "trace"]
