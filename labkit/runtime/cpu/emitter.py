"""The interface through which builtins, accesses, loops and the target emit code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from llvmlite.ir import IRBuilder, Value, VoidType
from numba import types

from labkit.base.numba_internals.compiler import ArrayStruct, CPUContext, cgutils, ir
from labkit.runtime.cpu.kinds import Typed
from labkit.runtime.cpu.state import (
    FAILED,
    I32,
    I64,
    MASK,
    OFFER,
    RESULT,
    SOURCE,
    Site,
    Thread,
    Wait,
    call,
    kind_of_wait,
    word,
)
from labkit.runtime.cpu.unit import CompilationUnit
from labkit.runtime.cpu.warps import STOP, WAIT

Action = Literal["load", "store", "atomic"]


class Axis(NamedTuple):
    """An integer index on one axis: as given, and with a negative one wrapped round."""

    number: int
    given: Value
    wrapped: Value
    size: Value
    outside: Value


class Indexing(NamedTuple):
    """One indexing expression. Through `.flat`, an array has a single axis."""

    action: Action
    name: str
    array: ArrayStruct
    shape: list[Value]
    is_flat: bool
    axes: list[Axis]


class Hooks(Protocol):
    """What a recording is told by the code outside `lowering`."""

    def index(self, indexing: Indexing, result: types.Type, perform: Callable[[], Value]) -> Value:
        """In place of a launch's bounds check."""

    def accessed(self, action: Action, element: types.Type, pointer: Value) -> None:
        """After an element has been read or written."""

    def allocated(self, kind: types.Array, array: Value, number: int) -> Value:
        """After a shared or local array has been made. Returns the array to use."""

    def waited(self, kind: Wait) -> None:
        """After the thread has passed a barrier or a warp operation."""

    def shuffled(self, present: Value, lane: Value, word: Value) -> Value:
        """After a shuffle has read `word` from a lane, which may not be `present`. Returns what to use."""


class Emitter(ABC):
    """One function's code, while it is being generated. Builtins get it as their first argument."""

    unit: CompilationUnit
    typed: Typed
    caller: "Emitter | None"  # None too if all calls share this code.
    context: CPUContext
    builder: IRBuilder
    thread: Thread
    hooks: Hooks | None  # Only in a recording.
    label: int  # Of the block that holds the statement being lowered.
    statement: ir.Stmt
    loc: ir.Loc

    @abstractmethod
    def typeof(self, name: str) -> types.Type: ...

    @abstractmethod
    def loadvar(self, name: str) -> Value: ...

    @abstractmethod
    def operands(self, expr: ir.Expr) -> list[ir.Var]:
        """The variables that an operator or a builtin is given, in the order of its parameters."""

    @abstractmethod
    def call_python(
        self, function: Callable, kinds: Sequence[types.Type], values: Sequence[Value], result: types.Type
    ) -> Value:
        """Call a part of the engine that is written in Python."""

    @property
    def path(self) -> tuple[int, ...]:
        """The statement, and the chain of calls that leads to it."""
        return (*(self.caller.path if self.caller else (id(self.typed),)), id(self.statement))

    @property
    def lines(self) -> tuple[object, ...]:
        """Like `path`, but the same for all the copies that Python may make of a statement."""
        return (*(self.caller.lines if self.caller else ()), self.typed.function, self.loc.line)

    def own_site(self) -> Site:
        return self.typed.site(self.loc.line)

    def users_site(self) -> Site:
        """Inside a library's function, the user's call of it."""
        return self.caller.users_site() if self.caller and not self.typed.is_users else self.own_site()

    def site(self) -> Site:
        return self.unit.site(self.path, self.own_site() if self.hooks else self.users_site())

    def assigned_name(self) -> str | None:
        """The variable that the statement's result ends up in, if it has one, or its place in a tuple."""
        paths: dict[str, tuple[int, ...]] = {}  # By temporary, the indices that lead to the result.
        for statement in self.typed.statements():
            if not isinstance(statement, ir.Assign):
                continue
            if (path := () if statement is self.statement else _path_in(statement.value, paths)) is None:
                continue
            if not statement.target.is_temp:
                return statement.target.unversioned_name + "".join(f"[{index}]" for index in path)
            paths[statement.target.name] = path
        return None

    def cast(self, value: Value, source: types.Type, target: types.Type) -> Value:
        return self.context.cast(self.builder, value, source, target)

    def array(self, kind: types.Array, value: Value) -> ArrayStruct:
        return self.context.make_array(kind)(self.context, self.builder, value)

    def itemsize(self, element: types.Type) -> int:
        return self.context.get_abi_sizeof(self.context.get_data_type(element))

    def send(self, kind: str, detail: tuple, *values: Value) -> None:
        """Call the host's method named `kind`, and stop if that raises."""
        raised = self.thread.send(self.unit.message(kind, self.site(), detail), *values)
        with self.builder.if_then(raised, likely=False):
            self._stop()

    def fail(self, kind: str, detail: tuple, *values: Value) -> None:
        self.thread.send(self.unit.message(kind, self.site(), detail), *values)
        self._stop()

    def _stop(self) -> None:
        if self.unit.widening:  # That the path ends here is what makes its branch a guard.
            call(self.builder, STOP, VoidType())
            self.builder.unreachable()
        else:
            self.builder.ret(I32(FAILED))

    def wait(self, place: int, offer: Value, mask: Value, source: Value) -> Value:
        """Wait for other threads. The result has the type of `offer`, which is i32 or i64."""
        builder, thread = self.builder, self.thread
        self.unit.facts.waits.add(kind := kind_of_wait(place))
        if self.unit.widening:
            return call(builder, f"{WAIT}.{offer.type}", offer.type, I32(place), offer, mask, source)
        words = {OFFER: offer, MASK: mask, SOURCE: source} if kind >= Wait.ACTIVE else {OFFER: offer}
        for field, value in words.items():
            builder.store(builder.zext(value, I64), word(builder, thread["slot"], field))
        thread.suspend(place)
        return builder.trunc(builder.load(word(builder, thread["slot"], RESULT)), offer.type)

    def burn(self, amount: Value, may_pause: Value = cgutils.true_bit) -> None:
        if not self.typed.is_engines:  # The engine's own loops are bounded.
            self.thread.burn(amount, self.unit.message("pause", self.site()), may_pause)

    def mark_line(self) -> None:
        """Give the instructions that follow a debug location, whose line is the site's number from 1."""
        if self.unit.marks_lines and not self.typed.is_engines:
            site = self.unit.site(("line", self.users_site()), self.users_site())
            self.builder.debug_metadata = self.unit.debug_location(self.builder.function, site.number + 1)


def emitter_of(builder: IRBuilder) -> Emitter | None:
    """None while numba compiles a helper of its own."""
    return getattr(builder, "emitter", None)


def _path_in(value: object, paths: dict[str, tuple[int, ...]]) -> tuple[int, ...] | None:
    """Where a copy, a new tuple or an unpacked one holds what `paths` lead to."""
    if isinstance(value, ir.Var):
        return paths.get(value.name)
    if not isinstance(value, ir.Expr):
        return None
    if value.op == "build_tuple":
        return next(
            ((n, *paths[item.name]) for n, item in enumerate(value.items) if item.name in paths), None
        )
    if value.op in ("exhaust_iter", "static_getitem") and (path := paths.get(value.value.name)):
        return path if value.op == "exhaust_iter" else path[1:] if path[0] == value.index else None
    return None
