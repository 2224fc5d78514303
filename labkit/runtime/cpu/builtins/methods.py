"""The methods of numbers and arrays that numba's CPU target lacks, or has only with an allocator."""

from collections.abc import Callable

from llvmlite.ir import Value
from numba import types

from labkit.base.numba_internals.compiler import array_value, contiguous_array, parse_dtype
from labkit.runtime.cpu.complaints import Complaint, described
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import Native


def _receiver(code: Emitter) -> Value:
    return code.loadvar(code.statement.value.func.name)


def _bit_count(this: types.Type) -> Native:
    return Native(this, [], lambda code: code.builder.ctpop(_receiver(code)))


def _view(this: types.Type, dtype: types.Type) -> Native:
    kind = parse_dtype(dtype)
    if not isinstance(kind, types.Integer | types.Float) or kind.bitwidth != this.bitwidth:
        raise Complaint(f"A {this} can be viewed only as a number of its own width, not {described(kind)}.")
    return Native(
        kind, [], lambda code: code.builder.bitcast(_receiver(code), code.context.get_value_type(kind))
    )


def _ravel(this: types.Type) -> Native:
    if this.layout != "C":
        raise Complaint("ravel() would have to copy this array, which is not contiguous. Use .flat.")
    kind = this.copy(ndim=1)

    def generate(code: Emitter) -> Value:
        old = code.array(this, _receiver(code))
        new = contiguous_array(code.context, code.builder, kind, old.data, [old.nitems])
        new.meminfo, new.parent = old.meminfo, old.parent
        return array_value(new)

    return Native(kind, [], generate, rejected="On a GPU, ravel() needs an allocator. Use reshape(-1).")


_OWNERS = {"bit_count": types.Integer, "view": types.Integer | types.Float, "ravel": types.Array}
# By the key that numba gives a bound method's type.
METHODS: dict[str, Callable[..., Native]] = {
    "own.bit_count": _bit_count,
    "own.view": _view,
    "own.ravel": _ravel,
}
_TEMPLATES = {key: type("Method", (), {"key": key}) for key in METHODS}


def own_method(owner: types.Type, name: str) -> types.BoundFunction | None:
    """The type of `owner.name`, if that is one of these."""
    if isinstance(owner, _OWNERS.get(name, ())):
        return types.BoundFunction(_TEMPLATES[f"own.{name}"], types.unliteral(owner))
    return None
