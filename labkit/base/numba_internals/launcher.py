"""What numba-cuda's launcher reads from an argument."""

import functools
from types import SimpleNamespace

import numpy as np
import torch
from numba import cuda
from numba.cuda.args import ArgHint

from labkit.base.numba_internals.functions import Jitted


class TensorArgument(ArgHint):
    """A tensor as numba's launcher reads it: a type, then a pointer, a shape and strides.

    `cuda.as_cuda_array` would cost more for each tensor than the whole launch does, since it enters a
    context, parses an interface and works out a type. Here all but the pointer is looked up.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        if tensor.is_conj() or tensor.is_neg():
            raise TypeError("its sign is applied lazily; call resolve_conj() or resolve_neg()")
        self.value, self.ptr = tensor, tensor.data_ptr()
        self.__dict__.update(_describe(tensor.shape, tensor.stride(), tensor.dtype))

    def to_device(self, retr: list, stream: object = 0) -> "TensorArgument":
        return self


@functools.lru_cache(4096)
def _describe(shape: tuple[int, ...], steps: tuple[int, ...], dtype: torch.dtype) -> dict[str, object]:
    from numba.cuda.np.numpy_support import from_dtype  # Only numba-cuda has this, and only a GPU needs it.

    element = np.dtype(str(dtype).removeprefix("torch."))
    strides = tuple(step * element.itemsize for step in steps)
    view = np.lib.stride_tricks.as_strided(np.empty(0, element), shape, strides)  # Never read.
    order = "C" if view.flags.c_contiguous else "F" if view.flags.f_contiguous else "A"
    return {
        "_numba_type_": cuda.types.Array(from_dtype(element), view.ndim, order),
        "_layout": SimpleNamespace(
            strides_in_bytes=strides, is_contiguous_c=order == "C", is_contiguous_f=order == "F"
        ),
        "shape": view.shape,
        "size": view.size,
        "dtype": element,
    }


class _NoneAsNull:
    """numba compiles a parameter that is None to an unused pointer, but its launcher cannot pass one."""

    @staticmethod
    def prepare_args(kind: object, value: object, **_: object) -> tuple[object, object]:
        return (cuda.types.uintp, 0) if value is None else (kind, value)


def allow_none(kernel: Jitted) -> None:
    """Let `kernel` take None, in what it has compiled and in what it will."""
    for options in (kernel.targetoptions, *(compiled.__dict__ for compiled in kernel.overloads.values())):
        if _NoneAsNull not in (extensions := options.get("extensions") or ()):
            options["extensions"] = [*extensions, _NoneAsNull]
