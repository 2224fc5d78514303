"""Flattening calls: device functions are inlined, and local and shared arrays move to the kernel's top."""

import ast
import functools
import operator
import re
from collections.abc import Callable

import numpy as np

from labkit.base.numba_internals.functions import Jitted, declared_signatures, python_function
from labkit.derivatives.expressions import Expressions
from labkit.derivatives.helpers import REDUCTIONS, TAKES
from labkit.derivatives.jumps import without_jumps
from labkit.derivatives.program import VIEW_METHODS, Allocation, Program, Unsupported
from labkit.derivatives.reading import FunctionNode, definition_of
from labkit.derivatives.scopes import Closure, Described, Flat, Range, Scope, Symbol, Value, outer
from labkit.derivatives.syntax import Block, callee, expression, name, statements_in
from labkit.kernel import Line
from labkit_kernels.storage import narrow, widen

Values = list[Value]

_PURE_IN_CUDA = re.compile(r"cuda\.(grid|gridsize|lanemask_lt|selp|fma|cbrt|popc|brev|clz|ffs|libdevice)\b")
_SHUFFLE_PARAMETERS = ("mask", "value", "src_lane", "delta", "lane_mask")
_OPERATORS = {operator.add: "a + b", operator.sub: "a - b", operator.mul: "a * b", operator.truediv: "a / b"}


class Calls(Expressions):
    """The second layer of `Flattener`."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.callers: list[FunctionNode] = []
        self.shared_arrays: dict[tuple[ast.Call, Allocation], str] = {}
        self.inlined_by_numba = False
        self.labels: dict[ast.expr, str] = {}  # The name that a value goes by, for a new array to take.
        self.left_over: set[str] = set()  # The variables of device functions that have returned.

    def run(self, statements: Block) -> None:
        raise NotImplementedError

    def _read_Call(self, node: ast.Call) -> Value:
        function, *values = self.read_all([node.func, *node.args, *(each.value for each in node.keywords)])
        count = len(values) - len(node.keywords)
        args = values[:count]
        keywords = {keyword.arg or "": v for keyword, v in zip(node.keywords, values[count:], strict=True)}
        if reduction := self._reduction(function, args):
            function, *args = reduction
        if isinstance(function, Closure):
            scope = Scope(function.scope.function, function.definition, function.scope)
            defaults = list(map(self.read, function.definition.args.defaults))
            return self._inline(scope, args, keywords, defaults)
        if isinstance(function, Symbol):
            if function.path in ("cuda.local.array", "cuda.shared.array"):
                given = dict(zip(("shape", "dtype"), args, strict=False)) | keywords
                return self._allocate(node, function.path.split(".")[1], given["shape"], given["dtype"])
            if (result := self._call_static(function, args, keywords)) is not None:
                return result
            if (function.path or "").startswith("cuda.shfl"):
                args += [keywords.pop(key) for key in _SHUFFLE_PARAMETERS if key in keywords]
        call = ast.Call(self.plain(function), list(map(self.plain, args)), [])
        call.keywords += [ast.keyword(key, self.plain(value)) for key, value in keywords.items()]
        may_write = callee(call).startswith("np.") and any(map(self.program.array_kind, call.args))
        if may_write or not _is_pure(function):
            self.effects.append("")
            return self.copied(call, re.sub(r".*\.|_sync|\W", "", callee(call)) + "_result")
        axes = self.program.constant(call.args[0]) if callee(call) in ("cuda.grid", "cuda.gridsize") else 1
        length = 2 if callee(call) in ("math.modf", "math.frexp") else axes
        return call if length == 1 else tuple(expression("call[k]", call=call, k=k) for k in range(length))

    def _reduction(self, function: Value, args: Values) -> Values | None:
        """A helper and its arguments, in place of a sum, minimum or maximum of a row of floats."""
        if isinstance(function, ast.Attribute):
            how, args = function.attr, [function.value, *args]
        elif isinstance(function, Symbol) and function.value in (sum, min, max, np.sum, np.min, np.max):
            how = function.value.__name__
        else:
            return None
        kind = self.program.array_kind(args[0]) if len(args) == 1 else None
        if how not in REDUCTIONS or not kind or kind.dtype.kind != "f":
            return None
        args = args if kind.ndim == 1 else [Flat(args[0])]
        helper, *others = (outer(self.program, how, each) for each in REDUCTIONS[how])
        return [helper, *args, *others]

    def _call_static(self, function: Symbol, args: Values, keywords: dict[str, Value]) -> Value:
        """None for a call that stays a call."""
        value = function.value
        if value is print:
            return ast.Constant(None)
        if value is range:
            bounds = [self.plain(arg) for arg in args]
            return Range(*[*([ast.Constant(0)] if len(bounds) == 1 else []), *bounds, ast.Constant(1)][:3])
        if re.fullmatch(r"cuda\.ld\w\w", function.path or ""):  # A cache hint changes no value.
            return self.item(*args)
        if args and isinstance(args[0], Described) and value in (len, min, max, sum):
            return args[0].length if value is len else None
        if value is len:
            sizes = args[0] if isinstance(args[0], tuple) else self.attribute(args[0], "shape")
            if isinstance(sizes, tuple):
                return ast.Constant(len(sizes)) if sizes is args[0] else sizes[0]
        if value is divmod:
            a, b = self.named(self.plain(args[0]), "dividend"), self.named(self.plain(args[1]), "divisor")
            return expression("a // b", a=a, b=b), expression("a % b", a=a, b=b)
        if value in tuple(_OPERATORS):
            return expression(_OPERATORS[value], a=self.plain(args[0]), b=self.plain(args[1]))
        if value is sum and isinstance(args[0], tuple):
            terms = map(self.number, (*args[1:], *args[0]))
            return functools.reduce(lambda a, b: ast.BinOp(a, ast.Add(), b), terms)
        if value in (min, max) and isinstance(args[0], tuple):
            return ast.Call(name(value.__name__), [self.plain(arg) for arg in args[0]], [])
        if function.path == "cuda.const.array_like":
            return args[0]
        if value in (widen, narrow):  # They do nothing unless an array holds the bits of 16-bit floats.
            has_bits = any(kind.dtype in (np.int16, np.uint16) for kind in self.program.arrays.values())
            return None if has_bits else args[0]
        if isinstance(value, type) and issubclass(value, tuple) and hasattr(value, "_fields"):
            return value(*args, **keywords)
        inner = python_function(value)
        owners = getattr(value, "__module__", None), type(getattr(value, "__self__", None)).__module__
        if not inner and {"random", "_random", "numpy.random", "numpy.random.mtrand"}.intersection(owners):
            raise Unsupported("it would draw other random numbers when run again. Use labkit_kernels.random")
        if function.path or not inner or not (definition := definition_of(inner)):
            return None
        defaults = [outer(self.program, "default", default) for default in inner.__defaults__ or ()]
        around = self.inlined_by_numba
        self.inlined_by_numba = value.targetoptions.get("inline") == "always"
        args, cast_result = self._declared_casts(value, args)
        result = self._inline(Scope(inner, definition), args, keywords, defaults)
        self.inlined_by_numba = around
        return cast_result(result)

    def _declared_casts(self, jitted: Jitted, args: Values) -> tuple[Values, Callable[[Value], Value]]:
        """A function that was given a signature converts its arguments and its result."""

        def cast(value: Value, declared: object) -> Value:
            if not hasattr(declared, "bitwidth"):
                return value
            return ast.Call(self.plain(outer(self.program, "", declared)), [value], [])

        if not (signatures := declared_signatures(jitted)):
            return args, lambda result: result
        if len(signatures) > 1:
            raise Unsupported(f"it calls {jitted.__name__}, which was given several signatures")
        (signature,) = signatures
        return list(map(cast, args, signature.args)), lambda result: cast(result, signature.return_type)

    def _allocate(self, site: ast.Call, space: str, shape: Value, dtype: Value) -> Value:
        sizes = self.program.constant(self.plain(shape))
        if sizes is None or not isinstance(dtype, Symbol) or dtype.dtype is None:
            raise Unsupported(f"the shape or dtype of this {space} array is not a constant")
        allocation = Allocation(space, tuple(np.atleast_1d(sizes).tolist()), dtype.dtype)
        # A device function has one shared array however often it is called, unless numba inlines it.
        if (site, allocation) in self.shared_arrays and not self.inlined_by_numba:
            return name(self.shared_arrays[site, allocation])
        label = self.labels.get(site, "")
        array = label if label in self.scope.reserved else self.program.fresh(label or space)
        self.scope.reserved.discard(array)
        self.program.allocate(array, allocation)
        if space == "shared":
            self.shared_arrays[site, allocation] = array
        else:
            self.emit(ast.Delete([name(array)]))
        return name(array)

    def enter(self, scope: Scope, args: Values, keywords: dict[str, Value], defaults: Values) -> None:
        """Make `scope` the current one, with these arguments."""
        signature = scope.definition.args
        names = [argument.arg for argument in signature.posonlyargs + signature.args]
        given = dict(zip(names[::-1], defaults[::-1], strict=False)) | dict(zip(names, args, strict=False))
        if signature.vararg:
            given[signature.vararg.arg] = tuple(args[len(names) :])
        self.scope = scope
        for parameter, value in (given | keywords).items():
            fixed = scope.is_fixed(parameter)
            scope.values[parameter] = self.named(value, parameter) if fixed else self.store(parameter, value)

    def _inline(self, scope: Scope, args: Values, keywords: dict[str, Value], defaults: Values) -> Value:
        definition, caller, origin = scope.definition, self.scope, self.origin
        if definition in self.callers:
            raise Unsupported(f"{function_name(definition)} calls itself")
        self.callers.append(definition)
        self.enter(scope, args, keywords, defaults)
        body = body_of(definition)
        returns = [each for each in statements_in(body) if isinstance(each, ast.Return)]
        with self.aside() as block:
            if returns == body[-1:] and returns[0].value:  # No variable is needed for the result.
                self.run(body[:-1])
                self.origin = origin_of(scope, returns[0])
                scope.result = self.read(returns[0].value)
            else:
                self.run(body)
        self.block += without_jumps(block, ast.Return, self.program.fresh)
        self.left_over.update(scope.variables.values())
        self.scope, self.origin = caller, origin
        self.callers.pop()
        return ast.Constant(None) if scope.result is None else scope.result


def _is_pure(function: Value) -> bool:
    if isinstance(function, Symbol):
        path = function.path or ""
        if path.startswith("cuda."):
            return bool(_PURE_IN_CUDA.match(path))
        return path not in ("", *TAKES.values())
    return callee(function) == "type" or getattr(function, "attr", "") in VIEW_METHODS


def function_name(definition: FunctionNode) -> str:
    return getattr(definition, "name", "function")


def body_of(definition: FunctionNode) -> Block:
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition)]
    return definition.body


def origin_of(scope: Scope, statement: ast.stmt | ast.Lambda) -> Line:
    return Line(scope.function.__code__.co_filename, statement.lineno, function_name(scope.definition))
