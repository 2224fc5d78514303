"""numba's typing and lowering of a statement, without the work that it repeats or throws away."""

import operator
from collections.abc import Callable, Sequence

from llvmlite.ir import IRBuilder, Type, Value
from numba import types
from numba.core import cgutils, cpu, ir, lowering
from numba.core.registry import cpu_target
from numba.core.typing.templates import Signature
from numba.np.arrayobj import fix_integer_index, load_item, store_item

_MAX_SIGNATURES = 4096
_signatures: dict[tuple[object, ...], Signature] = {}


def resolve_call(function: types.Type, args: Sequence[types.Type], kws: dict[str, types.Type]) -> Signature:
    """numba tries dozens of templates for each `a + b`, in each round of inference and again to lower it."""
    context = cpu_target.typing_context
    # An operator gets a new type with each new overload of it, and lowering asks that type what was chosen.
    kind = context._lookup_global(function) or function
    if not kws and (signature := _signatures.get((kind, *args))):
        return signature
    signature = context.resolve_function_type(function, args, kws)
    if signature and not kws and _is_fixed(kind, signature):
        if len(_signatures) > _MAX_SIGNATURES:
            _signatures.clear()
        _signatures[kind, *args] = signature
    return signature


def _is_fixed(function: types.Type, signature: Signature) -> bool:
    """An `@overload` is not: typing it also chooses the build that suits the caller's flags."""
    if isinstance(function, types.Function):
        return function._impl_keys.get(signature.args) is function.typing_key
    return isinstance(function, types.NumberClass)


def parts_of(kind: types.Type) -> list[types.Type]:
    """A tuple's items, or else the type alone. Indices, shapes and results may be either."""
    return list(kind) if isinstance(kind, types.BaseTuple) else [kind]


def typed_parts(builder: IRBuilder, kind: types.Type, value: Value) -> list[tuple[types.Type, Value]]:
    is_tuple = isinstance(kind, types.BaseTuple)
    values = cgutils.unpack_tuple(builder, value, len(kind)) if is_tuple else [value]
    return list(zip(parts_of(kind), values, strict=True))


class CPUContext(cpu.CPUContext):
    def get_function(self, function: object, signature: Signature, _firstcall: bool = True) -> Callable:
        # numba asks this at every access to an array, and reloads all its registries on finding nothing.
        if isinstance(function, str) and function == "__array__" and type(signature.args[0]) is types.Array:
            raise NotImplementedError
        return super().get_function(function, signature, _firstcall)

    def array_field(self, builder: IRBuilder, kind: types.Array, array: Value, name: str) -> Value:
        """numba would copy the whole array to the stack, and LLVM take it apart again."""
        return self.data_model_manager[kind].get(builder, array, name)

    def element_pointer(
        self, builder: IRBuilder, kind: types.Array, array: Value, index_kind: types.Type, index: Value
    ) -> Value:
        """`index` has an integer for each axis. A negative one counts from the end."""
        data = self.array_field(builder, kind, array, "data")
        shape, strides = (
            cgutils.unpack_tuple(builder, self.array_field(builder, kind, array, name), kind.ndim)
            for name in ("shape", "strides")
        )
        axes = zip(typed_parts(builder, index_kind, index), shape, strict=True)
        indices = [fix_integer_index(self, builder, *part, size) for part, size in axes]
        return cgutils.get_item_pointer2(self, builder, data, shape, strides, kind.layout, indices)


class Lower(lowering.Lower):
    def init(self) -> None:
        super().init()
        if not self.context.enable_nrt:  # Counting references takes a slot that can be emptied.
            # An argument that keeps its value needs no stack slot, which LLVM would load whole at each use.
            definitions = self.func_ir._definitions
            self._singly_assigned_vars.update(
                name for name in self.func_ir.arg_names if len(definitions.get(name, ())) == 1
            )

    def alloca_lltype(self, name: str, lltype: Type, datamodel: object = None) -> Value:
        """numba would parse a module to find the size, which only debug information needs."""
        return cgutils.alloca_once(self.builder, lltype, name=name)

    def lower_binop(self, result: types.Type, expr: ir.Expr, function: Callable) -> Value:
        if function in (operator.pow, operator.ipow):  # A constant exponent has code of its own.
            return super().lower_binop(result, expr, function)
        signature, kind = self.fndesc.calltypes[expr], cpu_target.typing_context._lookup_global(function)
        values = list(map(self._cast_var, (expr.lhs, expr.rhs), signature.args))
        value = self.context.get_function(kind, resolve_call(kind, signature.args, {}))(self.builder, values)
        return self.context.cast(self.builder, value, signature.return_type, result)

    def lower_getitem(
        self, result: types.Type, expr: ir.Expr, array: ir.Var, index: ir.Var, signature: Signature
    ) -> Value:
        if not (pointer := self._element(array, index, signature)):
            return super().lower_getitem(result, expr, array, index, signature)
        kind = signature.args[0]
        return self.context.cast(
            self.builder, load_item(self.context, self.builder, kind, pointer), kind.dtype, result
        )

    def lower_setitem(self, array: ir.Var, index: ir.Var, value: ir.Var, signature: Signature) -> None:
        if not (pointer := self._element(array, index, signature)):
            super().lower_setitem(array, index, value, signature)
            return
        kind, _, given = signature.args
        stored = self.context.cast(self.builder, self._cast_var(value, given), given, kind.dtype)
        store_item(self.context, self.builder, kind, stored, pointer)

    def _element(self, array: ir.Var, index: ir.Var, signature: Signature) -> Value | None:
        """The address, if the index picks one number out of an array."""
        if self.context.enable_boundscheck:  # As with NUMBA_BOUNDSCHECK=1.
            return None
        kind, index_kind = signature.args[:2]
        parts = parts_of(index_kind)
        is_plain = type(kind) is types.Array and isinstance(kind.dtype, types.Number | types.Boolean)
        if not (is_plain and len(parts) == kind.ndim and all(isinstance(p, types.Integer) for p in parts)):
            return None
        return self.context.element_pointer(
            self.builder, kind, self._cast_var(array, kind), index_kind, self._cast_var(index, index_kind)
        )
