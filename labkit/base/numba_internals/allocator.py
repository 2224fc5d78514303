"""The allocator that compiled numba code takes its arrays from."""

from collections.abc import Callable

from numba.core.runtime import _nrt_python as allocator


def allocates(run: Callable[[], object]) -> bool:
    """Call `run`, and say whether compiled code allocated meanwhile."""
    was_counting = allocator.memsys_stats_enabled()
    allocator.memsys_enable_stats()
    try:
        before = allocator.memsys_get_stats_alloc()
        run()
        return allocator.memsys_get_stats_alloc() > before
    finally:
        if not was_counting:
            allocator.memsys_disable_stats()
