"""Atomics, fences, and accesses with cache hints."""

import functools
from collections.abc import Callable

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types

from labkit.base.numba_internals.compiler import Signature, variable_name
from labkit.runtime.cpu.accesses import checked
from labkit.runtime.cpu.builtins.table import BUILTINS, builtin, concrete
from labkit.runtime.cpu.complaints import Complaint, described, listed
from labkit.runtime.cpu.emitter import Action, Emitter
from labkit.runtime.cpu.kinds import Native
from labkit.runtime.cpu.state import I64


def _fence(code: Emitter, _: Signature) -> None:
    code.builder.fence("seq_cst")


for _scope in ("", "_block", "_system"):
    concrete(f"cuda.threadfence{_scope}", [types.none()], _fence)
concrete("cuda.nanosleep", [types.none(types.uint32)], lambda code, _, nanoseconds: None)


def _exchange_if(comparison: str) -> Callable[..., Value]:
    """A float maximum or minimum that never replaces a NaN and never stores one, as numba-cuda's does."""

    def update(builder: IRBuilder, pointer: Value, value: Value) -> Value:
        bits = ir.IntType(32 if isinstance(value.type, ir.FloatType) else 64)
        pointer = builder.bitcast(pointer, bits.as_pointer())
        look, swap, done = (builder.append_basic_block(name) for name in ("look", "swap", "done"))
        builder.branch(look)
        builder.position_at_end(look)
        old_bits = builder.load_atomic(pointer, "monotonic", bits.width // 8)
        old = builder.bitcast(old_bits, value.type)
        builder.cbranch(builder.fcmp_ordered(comparison, value, old), swap, done)
        builder.position_at_end(swap)
        outcome = builder.cmpxchg(pointer, old_bits, builder.bitcast(value, bits), "monotonic", "monotonic")
        builder.cbranch(builder.extract_value(outcome, 1), done, look)
        builder.position_at_end(done)
        return old

    return update


def _compare_and_swap(builder: IRBuilder, pointer: Value, old: Value, value: Value) -> Value:
    return builder.extract_value(builder.cmpxchg(pointer, old, value, "seq_cst", "seq_cst"), 0)


# LLVM's operation for (signed, unsigned, floating) elements. None where CUDA has none.
_ATOMICS: dict[str, tuple[str | Callable[..., Value] | None, ...]] = {
    "add": ("add", "add", "fadd"),
    "sub": ("sub", "sub", "fsub"),
    "max": ("max", "umax", _exchange_if(">")),
    "min": ("min", "umin", _exchange_if("<")),
    "nanmax": ("max", "umax", "fmax"),
    "nanmin": ("min", "umin", "fmin"),
    "and_": ("and", "and", None),
    "or_": ("or", "or", None),
    "xor": ("xor", "xor", None),
    "exch": ("xchg", "xchg", None),
    "inc": (None, "uinc_wrap", None),
    "dec": (None, "udec_wrap", None),
    "cas": (_compare_and_swap, _compare_and_swap, None),
}


def _index_type(path: str, array: types.Type, index: types.Type) -> types.Type:
    if isinstance(index, types.BaseTuple):
        if len(index) == array.ndim and all(map(_is_number, index)):
            return types.UniTuple(types.int64, array.ndim)
    elif array.ndim == 1 and _is_number(index):
        return types.int64
    raise Complaint(f"{path} needs {array.ndim} integer indices, but got {listed([index])}.")


def _is_number(kind: types.Type) -> bool:
    plain = kind.type if isinstance(kind, types.Optional) else kind
    return isinstance(plain, types.Integer | types.Float | types.Boolean)


def _at_element(
    action: Action, result: types.Type, kinds: list[types.Type], act: Callable[..., Value], rejected: str = ""
) -> Native:
    """A builtin `(array, index, *numbers)` that is `act(code, pointer, *numbers)`, after a bounds check."""
    array, index = kinds[:2]

    def generate(code: Emitter, values: Value, position: Value, *numbers: Value) -> Value:
        def perform() -> Value:
            pointer = code.context.element_pointer(code.builder, array, values, index, position)
            return act(code, pointer, *numbers)

        name = variable_name(code.operands(code.statement.value)[0])
        return checked(code, action, name, (array, index), (values, position), result, perform)

    return Native(result, kinds, generate, rejected=rejected)


# These choose how a GPU caches an access, which a CPU has no use for.


@builtin("cuda.ldca", "cuda.ldcg", "cuda.ldcs", "cuda.ldlu", "cuda.ldcv")
def _hinted_load(array: types.Type, i: types.Type) -> Native:
    if not isinstance(array, types.Array):
        raise Complaint(f"A load with a cache hint takes (array, index), but got ({listed([array, i])}).")
    kinds = [array, _index_type("A load", array, i)]
    return _at_element(
        "load", array.dtype, kinds, lambda code, at: code.context.unpack_value(code.builder, array.dtype, at)
    )


@builtin("cuda.stcg", "cuda.stcs", "cuda.stwb", "cuda.stwt")
def _hinted_store(array: types.Type, i: types.Type, value: types.Type) -> Native:
    if not (isinstance(array, types.Array) and array.mutable):
        raise Complaint(f"A store with a cache hint needs a writable array, but got {listed([array])}.")
    kinds = [array, _index_type("A store", array, i), array.dtype]
    return _at_element(
        "store",
        types.none,
        kinds,
        lambda code, at, x: code.context.pack_value(code.builder, array.dtype, x, at),
    )


def _atomic(name: str, array: types.Type, index: types.Type, *operands: types.Type) -> Native:
    path = f"cuda.atomic.{name}"
    if not isinstance(array, types.Array) or operands[-1] is None:
        shown = "old, value" if name == "cas" else "value"
        raise Complaint(
            f"{path} takes (array, index, {shown}), but got "
            f"({listed(kind for kind in (array, index, *operands) if kind is not None)}). "
            "Pass the array and the index apart: `table, i`, not `table[i]`."
        )
    element = array.dtype
    column = 2 if isinstance(element, types.Float) else 0 if getattr(element, "signed", False) else 1
    operation = _ATOMICS[name][column]
    if not (isinstance(element, types.Integer | types.Float) and element.bitwidth >= 32 and operation):
        raise Complaint(f"{path} does not take {described(element)} arrays, here or on a GPU.")
    if not array.mutable:
        raise Complaint(f"{path} cannot change a read-only array.")
    if unfit := [kind for kind in operands if not _is_number(kind)]:
        raise Complaint(f"{path} needs a single number as its value, but got {listed(unfit)}.")

    def update(code: Emitter, pointer: Value, *numbers: Value) -> Value:
        if callable(operation):
            old = operation(code.builder, pointer, *numbers)
        else:
            old = code.builder.atomic_rmw(operation, pointer, *numbers, "monotonic")
        if code.hooks:
            code.hooks.accessed("atomic", element, pointer)
        return old

    kinds = [array, _index_type(path, array, index), *[element] * len(operands)]
    rejected = f"On a GPU, {path} takes a 1-D array and a plain integer, or more axes and a tuple."
    return _at_element(
        "atomic", element, kinds, update, rejected * (array.ndim < 2 and kinds[1] != types.int64)
    )


def _with_one_value(name: str, ary: types.Type, idx: types.Type, val: types.Type | None = None) -> Native:
    return _atomic(name, ary, idx, val)


BUILTINS.update({f"cuda.atomic.{name}": functools.partial(_with_one_value, name) for name in _ATOMICS})


@builtin("cuda.atomic.cas")
def _cas(ary: types.Type, idx: types.Type, old: types.Type, val: types.Type | None = None) -> Native:
    return _atomic("cas", ary, idx, old, val)


@builtin("cuda.atomic.compare_and_swap")
def _cas_first(ary: types.Type, old: types.Type, val: types.Type) -> Native:
    cas = _atomic("cas", ary, types.int64, old, val)
    return Native(
        cas.return_type,
        [ary, *cas.args[2:]],
        lambda code, array, *numbers: cas.generate(code, array, I64(0), *numbers),
    )
