"""The engine's own numba types and signatures, and a function with its types."""

import inspect
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import FunctionType

from llvmlite.ir import Value
from numba import types
from numba.extending import models, register_model

from labkit.base.explaining import is_users_file
from labkit.base.numba_internals.compiler import Signature, TypeInferer, control_flow, ir
from labkit.base.numba_internals.functions import jit_option
from labkit.base.numba_internals.lowering import parts_of
from labkit.runtime.cpu.state import Site

# The type of `cuda.threadIdx` and its like.
DIM3 = types.NamedUniTuple(types.int32, 3, namedtuple("Dim3", "x y z"))


class Named(types.Dummy):
    """A namespace or a builtin, known by its path: "cuda.atomic", "cuda.atomic.add", "math.exp"."""


class DeviceFunction(types.Dummy):
    """A function whose Python source the engine compiles. `source` is the object that the kernel names."""

    def __init__(self, source: FunctionType) -> None:
        self.source = source
        super().__init__(getattr(source, "py_func", source).__name__)

    @property
    def key(self) -> int:
        return id(self.source)


register_model(Named)(models.OpaqueModel)
register_model(DeviceFunction)(models.OpaqueModel)


def method_name(method: types.BoundFunction) -> str:
    key = method.typing_key
    return key[1] if isinstance(key, tuple) else str(key).rpartition(".")[2]


# Emits a builtin: it takes the `Emitter` and the arguments' values.
Generate = Callable[..., Value | None]


class Native(Signature):
    """A builtin's signature, with `generate(code, *values)` to emit it.

    `cooperates` says that it involves other threads. `rejected` is why a GPU's compiler would refuse it.
    """

    def __init__(
        self,
        result: types.Type,
        args: Sequence[types.Type],
        generate: Generate,
        *,
        cooperates: bool = False,
        rejected: str = "",
    ) -> None:
        super().__init__(result, tuple(args), None)
        self.generate, self.cooperates, self.rejected = generate, cooperates, rejected


@dataclass(eq=False)
class Typed:
    """A function with the type of every variable, for one set of argument types."""

    source: Callable
    function: FunctionType
    args: tuple[types.Type, ...]
    result: types.Type = None
    form: ir.FunctionIR = None
    typemap: dict[str, types.Type] = field(default_factory=dict)
    calltypes: dict[ir.Inst, Signature] = field(default_factory=dict)
    inferer: TypeInferer | None = None  # Only while its types are being found.
    cooperates: bool = False
    # What a GPU's compiler would refuse, with the line.
    rejections: list[tuple[str, int]] = field(default_factory=list)

    def site(self, line: int | None) -> Site:
        code = self.function.__code__
        return Site(0, self.function.__name__, code.co_filename, line or code.co_firstlineno)

    def statements(self) -> Iterator[ir.Stmt]:
        for block in self.form.blocks.values():
            yield from block.body

    def callees(self, block: ir.Block) -> list["Typed"]:
        signatures = (self.calltypes.get(expr) for expr in block.find_exprs("call"))
        return [signature.callee for signature in signatures if isinstance(signature, DeviceCall)]

    @property
    def called(self) -> list["Typed"]:
        return [call.callee for call in self.calltypes.values() if isinstance(call, DeviceCall)]

    @cached_property
    def has_loops(self) -> bool:
        """Recursion is a loop too."""
        return bool(self.loops or self.recursive) or any(callee.has_loops for callee in self.called)

    @cached_property
    def recursive(self) -> set["Typed"]:
        """At least one from each cycle of calls that it reaches."""
        found, seen = set(), set()

        def visit(typed: Typed, callers: tuple[Typed, ...]) -> None:
            if typed in callers:
                found.add(typed)
            elif typed not in seen:
                seen.add(typed)
                for callee in typed.called:
                    visit(callee, (*callers, typed))

        visit(self, ())
        return found

    @cached_property
    def loops(self) -> dict[int, set[int]]:
        """The labels of each loop's blocks, by the label of its header."""
        return {header: loop.body for header, loop in control_flow(self.form.blocks).loops().items()}

    @property
    def is_engines(self) -> bool:
        return (self.function.__module__ or "").startswith(__package__)

    @property
    def is_users(self) -> bool:
        return is_users_file(self.function.__code__.co_filename)

    @property
    def returns_array(self) -> bool:
        parts = parts_of(self.result)
        return any(isinstance(part, types.Array | types.Record | types.BaseTuple) for part in parts)

    @property
    def inlined(self) -> bool:
        return jit_option(self.source, "inline") in ("always", True)


class DeviceCall(Signature):
    """A call of a device function."""

    def __init__(self, result: types.Type, callee: Typed, parameters: inspect.Signature) -> None:
        super().__init__(result, callee.args, None, parameters)
        self.callee = callee

    @property
    def cooperates(self) -> bool:
        return self.callee.cooperates
