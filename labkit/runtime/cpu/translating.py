"""Rewriting a kernel so that numba's CPU target can compile it.

The rewritten function takes a `Thread` first. Index registers become its fields, device functions pass it on,
`cuda` functions become their CPU versions, and a bounds check goes before every array access.
"""

import inspect
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from numba import cuda, njit, types

from labkit.runtime.cpu import thread
from labkit.runtime.cpu.bounds import check_index
from labkit.runtime.cpu.builtins import ATOMICS, CUDA_FUNCTIONS, MATH_FUNCTIONS
from labkit.runtime.cuda_names import NAMESPACES, cuda_path
from labkit.runtime.numba_internals import (
    NO_ALLOCATOR,
    build_definitions,
    intermediate_form,
    ir,
    jit_option,
    pipeline_from,
    python_function,
    refresh_definitions,
)

_THREAD = "labkit_thread"
_TAKE_THREAD = {"cuda.grid": thread.grid, "cuda.gridsize": thread.gridsize}
_NEED_SIMULATOR = ("cuda.shared.array", "cuda.syncthreads")
_NAMESPACES = {"cuda", *(f"cuda.{name}" for name in NAMESPACES)}
_UNKNOWN: Any = object()


class NeedsSimulator(Exception):
    """The kernel's threads cooperate, so they cannot run one after another. Carries the feature."""


@dataclass(frozen=True)
class _Cuda:
    path: str


def translate(jitted: Any, translated: dict[Any, Any] | None = None) -> Any:
    """A lazily compiled CPU function `(thread, *args)` for a kernel or a device function."""
    translated = {} if translated is None else translated
    function = python_function(jitted)
    assert function is not None
    if function not in translated:
        stub = _stub_with_thread(function)
        translated[function] = njit(
            stub,
            pipeline_class=pipeline_from(lambda: _Rewrite(function, stub, translated).run()),
            error_model="numpy",
            forceinline=True,
            # CUDA fuses multiplies and adds unless told not to.
            fastmath=True if jit_option(jitted, "fastmath") else {"contract"},
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
            **NO_ALLOCATOR,
        )
        # A dry run, so that a feature the CPU lacks is reported before anything compiles.
        _Rewrite(function, stub, translated).run()
    return translated[function]


def _stub_with_thread(function: FunctionType) -> FunctionType:
    """An empty function with the translated signature, which numba needs to bind keywords and defaults."""
    parameters = inspect.signature(function).parameters.values()
    names = [("*" if p.kind is p.VAR_POSITIONAL else "") + p.name for p in parameters]
    stub = eval(f"lambda {', '.join([_THREAD, *names])}: None", {"__name__": function.__module__})
    stub.__name__, stub.__qualname__ = function.__name__, function.__qualname__
    stub.__defaults__ = function.__defaults__
    return stub


class _Rewrite:
    def __init__(self, function: FunctionType, stub: FunctionType, translated: dict[Any, Any]) -> None:
        self.function, self.stub, self.translated = function, stub, translated
        self.form = intermediate_form(function)
        self.definitions = build_definitions(self.form.blocks)
        self.scope = self.form.blocks[min(self.form.blocks)].scope
        self.thread = self.scope.define(_THREAD, self.form.loc)
        self.body: list[Any] = []

    def run(self) -> Any:
        form = self.form
        for label, block in form.blocks.items():
            self.body = []
            if label == min(form.blocks):
                self.body.append(ir.Assign(ir.Arg(_THREAD, 0, form.loc), self.thread, form.loc))
            for statement in block.body:
                if isinstance(statement, ir.SetItem):
                    self._check(statement.target, statement.index, statement.loc)
                elif isinstance(statement, ir.Assign):
                    statement = ir.Assign(self._value(statement.value), statement.target, statement.loc)
                self.body.append(statement)
            block.body = self.body
        form.arg_count += 1
        form.arg_names = (_THREAD, *form.arg_names)
        form.func_id.arg_count, form.func_id.arg_names = form.arg_count, list(form.arg_names)
        form.func_id.pysig = inspect.signature(self.stub)
        refresh_definitions(form)
        return form

    def _constant(self, node: Any) -> Any:
        """The object that a global, or an attribute of a module, stands for."""
        if isinstance(node, ir.Var):
            definitions = self.definitions.get(node.name, [])
            return self._constant(definitions[0]) if len(definitions) == 1 else _UNKNOWN
        if isinstance(node, ir.Global | ir.FreeVar):
            value = node.value
        elif isinstance(node, ir.Expr) and node.op == "getattr":
            owner = self._constant(node.value)
            if isinstance(owner, _Cuda) and owner.path in _NAMESPACES:
                value = getattr(cuda, node.attr, None)
                if not isinstance(value, types.Type):
                    return _Cuda(f"{owner.path}.{node.attr}")
            elif isinstance(owner, ModuleType):
                value = getattr(owner, node.attr, _UNKNOWN)
            else:
                return _UNKNOWN
        else:
            return _UNKNOWN
        return _Cuda(path) if (path := cuda_path(value)) else value

    def _value(self, node: Any) -> Any:
        if isinstance(node, ir.Arg):
            return ir.Arg(node.name, node.index + 1, node.loc)
        if isinstance(node, ir.Expr) and node.op == "getitem":
            self._check(node.value, node.index, node.loc)
        if isinstance(node, ir.Expr) and node.op == "call":
            return self._call(node)
        constant = _UNKNOWN if isinstance(node, ir.Var) else self._constant(node)
        if isinstance(constant, _Cuda):
            return self._cuda_feature(constant.path, node.loc)
        if python_function(constant):
            return ir.Global(constant.__name__, translate(constant, self.translated), node.loc)
        if id(constant) in MATH_FUNCTIONS:
            return ir.Global(constant.__name__, MATH_FUNCTIONS[id(constant)], node.loc)
        if isinstance(constant, types.Type):
            return ir.Global(str(constant), constant, node.loc)
        return node

    def _cuda_feature(self, path: str, loc: Any) -> Any:
        if path in _NAMESPACES:
            return ir.Const(None, loc)
        if path in thread.REGISTERS:
            return ir.Expr.getattr(self.thread, path.removeprefix("cuda."), loc)
        if path.startswith(_NEED_SIMULATOR):
            raise NeedsSimulator(path)
        if replacement := _TAKE_THREAD.get(path) or CUDA_FUNCTIONS.get(path):
            return ir.Global(path, replacement, loc)
        raise NotImplementedError(
            f"{self.function.__name__} uses {path} (line {loc.line}), which has no CPU version. If the name "
            "is spelled right, it needs CUDA tensors: warp, libdevice and fp16 functions need a GPU."
        )

    def _call(self, call: Any) -> Any:
        callee = self._constant(call.func)
        path = callee.path if isinstance(callee, _Cuda) else None
        if path in _TAKE_THREAD or python_function(callee):
            return ir.Expr.call(call.func, [self.thread, *call.args], call.kws, call.loc, vararg=call.vararg)
        given = dict(zip(("ary", "idx"), call.args, strict=False)) | dict(call.kws)
        if path in ATOMICS and {"ary", "idx"} <= given.keys():
            self._check(given["ary"], given["idx"], call.loc)
        elif path == "cuda.atomic.compare_and_swap" and "ary" in given:
            self._check(given["ary"], self._emit(ir.Const(0, call.loc)), call.loc)
        return call

    def _check(self, array: Any, index: Any, loc: Any) -> None:
        name = "an array" if array.is_temp else f"`{array.unversioned_name}`"
        site = self._emit(ir.Const(f"{name} at line {loc.line} of {self.function.__name__}", loc))
        checker = self._emit(ir.Global("check_index", check_index, loc))
        self._emit(ir.Expr.call(checker, [self.thread, site, array, index], (), loc))

    def _emit(self, value: Any) -> Any:
        target = self.scope.redefine("$labkit", value.loc)
        self.body.append(ir.Assign(value, target, value.loc))
        return target
