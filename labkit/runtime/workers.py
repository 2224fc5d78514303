"""Spreading serial, GIL-free kernels over cores.

numba's own `parallel=True` kills forked workers and overwrites torch's thread count, so it is not used.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from labkit.base.machine import usable_cores

# Below this, waking a second core costs more than it saves.
_WORTH_SHARING_SECONDS = 100e-6
# Ranges stay about this short, so that an interrupt is heard between them.
_RANGE_SECONDS = 0.1
_RANGES_PER_WORKER = 4

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_forked = False


def _note_fork() -> None:
    # A child inherits the records of its parent's threads, but not the threads.
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def worker_count() -> int:
    return 1 if _forked else min(torch.get_num_threads(), usable_cores())


@functools.cache
def _openmp_parallel() -> Callable[..., None] | None:
    """The entry point of torch's OpenMP pool, where torch uses GNU's.

    Its threads spin for milliseconds after each torch op, so a second pool would fight them for cores.
    """
    try:
        parallel = ctypes.CDLL(None).GOMP_parallel
    except (AttributeError, OSError, TypeError):
        return None
    parallel.argtypes, parallel.restype = [_Callback, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


@functools.cache
def _python_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(usable_cores(), thread_name_prefix="labkit")


def run_ranges(
    run: Callable[[int, int], None],
    count: int,
    expected_seconds: float,
    failures: dict[int, BaseException] | None = None,
) -> None:
    """Call `run(first, last)` on ranges that cover `range(count)`, on several cores if that pays.

    Errors and interrupts are put in `failures` as they happen, so that a long range can look and give up.
    """
    if expected_seconds < _WORTH_SHARING_SECONDS or count < 2:
        run(0, count)
        return
    workers = min(worker_count(), count)
    wanted = workers if expected_seconds < 10 * _WORTH_SHARING_SECONDS else workers * _RANGES_PER_WORKER
    pieces = min(count, max(wanted, int(expected_seconds / _RANGE_SECONDS)))
    pending, unfinished = iter(range(pieces)), iter(range(pieces - 1, -1, -1))
    errors = {} if failures is None else failures
    caller, running = threading.get_ident(), threading.Lock()
    running.acquire()

    def work(_: object = None) -> None:
        piece = pieces
        try:
            while not errors and (piece := next(pending, pieces)) < pieces:
                run(count * piece // pieces, count * (piece + 1) // pieces)
                if not next(unfinished):
                    running.release()
            # Only the caller hears Ctrl-C, and it would not while it waited inside OpenMP.
            while threading.get_ident() == caller and not errors and not running.acquire(timeout=0.02):
                pass
        except BaseException as error:  # Nothing may unwind through OpenMP, not even an interrupt.
            errors[piece if isinstance(error, Exception) else -1] = error

    if workers == 1:
        work()
    elif parallel := _openmp_parallel():
        parallel(_Callback(work), None, workers, 0)
    else:
        others = [_python_pool().submit(work) for _ in range(workers - 1)]
        work()
        wait([other for other in others if not other.cancel()])
    if errors:
        raise errors[min(errors)]
