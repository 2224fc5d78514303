"""The engine's own numba types and signatures."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba import types
from numba.extending import models, register_model

from labkit.base.numba_internals.compiler import Signature


class Dim3(NamedTuple):
    x: int
    y: int
    z: int


DIM3 = types.NamedUniTuple(types.int32, 3, Dim3)


class Named(types.Dummy):
    """A namespace or a builtin, known by its path: "cuda.atomic", "cuda.atomic.add", "math.exp"."""


class DeviceFunction(types.Dummy):
    """A function whose Python source the engine compiles. `source` is the object that the kernel names."""

    def __init__(self, source: Any) -> None:
        self.source = source
        super().__init__(getattr(source, "py_func", source).__name__)

    @property
    def key(self) -> int:
        return id(self.source)


register_model(Named)(models.OpaqueModel)
register_model(DeviceFunction)(models.OpaqueModel)


class Native(Signature):
    """A builtin's signature, with `generate(code, *values)` to emit it.

    `cooperates` says that it involves other threads. `rejected` is why a GPU's compiler would refuse it.
    """

    def __init__(
        self,
        result: Any,
        args: Sequence[Any],
        generate: Callable[..., Any],
        *,
        cooperates: bool = False,
        rejected: str = "",
    ) -> None:
        super().__init__(result, tuple(args), None)
        self.generate, self.cooperates, self.rejected = generate, cooperates, rejected


class Call(Signature):
    """A call of a device function. `callee` is its `Typed` form for these arguments."""

    def __init__(self, result: Any, callee: Any, parameters: Any) -> None:
        super().__init__(result, callee.args, None, parameters)
        self.callee = callee

    @property
    def cooperates(self) -> bool:
        return self.callee.cooperates
