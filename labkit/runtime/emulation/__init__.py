"""`emulate_gpu`: numba's own host code, over a pretend device whose memory is the host's.

Only the lowest layer is replaced. So `to_device`, slices, `cuda.reduce` and `vectorize` are numba's, with
numba's checks and messages.
"""

from contextlib import ExitStack

import torch
from numba import cuda


class Emulation(ExitStack):
    """Undoes `emulate_gpu` when a `with` block ends, or on `close()`."""

    def __init__(self, outcome: str) -> None:
        super().__init__()
        self._outcome = outcome

    def __repr__(self) -> str:
        return f"<{self._outcome}>"


def emulate_gpu() -> Emulation:
    """Make `numba.cuda`'s host calls work with no GPU, so that other people's code runs as written.

    `kernel[blocks, threads](...)`, signatures, device arrays, streams and events then use the CPU engine.
    It acts when called, for the whole process. In a `with` block it is undone on leaving. Where there is a
    GPU it changes nothing.

    >>> import numpy as np
    >>> from numba import cuda
    >>> import labkit
    >>> with labkit.emulate_gpu():
    ...     @cuda.jit("void(int32[:])")
    ...     def count(out):
    ...         out[cuda.grid(1)] = cuda.grid(1)
    ...     out = cuda.device_array(4, np.int32)
    ...     count[2, 2](out)
    ...     print(out.copy_to_host())
    [0 1 2 3]
    """
    if cuda.is_available() or torch.cuda.is_available():
        return Emulation("numba.cuda already has a device, real or emulated: nothing has changed")
    # Imported late: with NUMBA_ENABLE_CUDASIM set, numba has no driver to replace.
    from labkit.base.numba_internals.driver import replace_driver
    from labkit.runtime.emulation.device import Context
    from labkit.runtime.emulation.kernels import configure, forall

    emulation = Emulation("numba.cuda now runs on the CPU, so its timings say nothing about a GPU")
    replace_driver(emulation, Context(), configure, forall)
    return emulation
