"""The tables of builtins. Each entry takes a call's argument types, and gives a `Native` or complains."""

from collections.abc import Callable, Sequence

from llvmlite.ir import Value
from numba import types

from labkit.base.numba_internals.compiler import Signature, cpu_typing_context
from labkit.runtime.cpu.complaints import Complaint, listed
from labkit.runtime.cpu.emitter import Emitter
from labkit.runtime.cpu.kinds import Generate, Native

Typer = Callable[..., Signature]

BUILTINS: dict[str, Typer] = {}
# By Python's own function. These may give None, which leaves the call to numba.
OPERATORS: dict[object, Typer] = {}
NAMESPACES = {
    "cuda",
    *(f"cuda.{name}" for name in ("atomic", "cg", "const", "fp16", "libdevice", "local", "shared")),
    "grid_group",
}


def builtin(*paths: str) -> Callable[[Typer], Typer]:
    def enter(typer: Typer) -> Typer:
        BUILTINS.update(dict.fromkeys(paths, typer))
        return typer

    return enter


def choose(name: str, cases: Sequence[Signature], args: Sequence[types.Type]) -> Signature:
    """The signature that fits best, by numba's own rating."""
    plain = [types.unliteral(arg) for arg in args]
    if chosen := cpu_typing_context().resolve_overload(name, cases, plain, {}):
        return chosen
    taken = " or ".join(f"({listed(case.args)})" for case in cases)
    raise Complaint(f"{name} does not take ({listed(args)}). It takes {taken}.")


def native(signature: Signature, generate: Generate, cooperates: bool = False) -> Native:
    """For a `generate(code, signature, *values)`."""

    def emit(code: Emitter, *values: Value) -> Value | None:
        return generate(code, signature, *values)

    return Native(signature.return_type, signature.args, emit, cooperates=cooperates)


def concrete(path: str, cases: Sequence[Signature], generate: Generate, cooperates: bool = False) -> None:
    """A builtin with fixed signatures. `generate(code, signature, *values)` emits the chosen one."""
    BUILTINS[path] = lambda *args: native(choose(path, cases, args), generate, cooperates)


def in_python(path: str, cases: Sequence[Signature], function: Callable) -> None:
    """A builtin that is written as a device function."""
    concrete(
        path,
        cases,
        lambda code, chosen, *values: code.call_python(function, chosen.args, values, chosen.return_type),
    )
