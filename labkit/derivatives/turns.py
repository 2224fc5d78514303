"""The most turns that each loop can take in one launch, by interval arithmetic. That sizes the tapes."""

import ast
import functools
import itertools
import math
import operator
import re
from collections.abc import Callable

import numpy as np

from labkit.derivatives.jumps import jumps_out
from labkit.derivatives.launches import Launch
from labkit.derivatives.program import Program
from labkit.derivatives.syntax import Block, Loop, assigned_in, callee, indices, range_of, text, turn_of

# The least and the most that a number can be. A truth value is 0 or 1.
Interval = tuple[float, float]
Values = dict[str, Interval]
_ANY, _EITHER, _SIZE = (-math.inf, math.inf), (0, 1), (0, math.inf)
# A bound far above the fewest turns may be far above the real number too, so it counts only if it is small.
_MOST_IF_LOOSE = 64
_MOST_FOLLOWED = 4096  # A `while` is followed turn by turn.
_STATEMENTS_TO_SPEND = 30_000


def _floor_divide(a: float, b: float) -> float:
    return a // b if math.isfinite(a) else a * math.copysign(1, b)


def _multiply(a: float, b: float) -> float:
    return a * b if a and b else 0


def _at_corners(function: Callable[[float, float], float], a: Interval, b: Interval) -> Interval:
    corners = list(itertools.starmap(function, itertools.product(a, b)))
    return min(corners), max(corners)


def _truth(value: Interval) -> Interval:
    return int(value[0] > 0 or value[1] < 0), int(value != (0, 0))


def _either(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def _binary(how: ast.operator, a: Interval, b: Interval) -> Interval:
    if isinstance(how, ast.LShift | ast.RShift) and 0 <= b[0] <= b[1] < 63:
        how, b = ast.Mult() if isinstance(how, ast.LShift) else ast.FloorDiv(), (2 ** b[0], 2 ** b[1])
    match how:
        case ast.Add():
            found = a[0] + b[0], a[1] + b[1]
        case ast.Sub():
            found = a[0] - b[1], a[1] - b[0]
        case ast.Mult():
            found = _at_corners(_multiply, a, b)
        case ast.FloorDiv() if b[0] > 0 or b[1] < 0:
            found = _at_corners(_floor_divide, a, b)
        case ast.Mod() if b[0] > 0:
            found = (a[0] % b[0],) * 2 if a[0] == a[1] and b[0] == b[1] else (0, b[1] - 1)
        case ast.BitAnd() if b[0] >= 0:
            found = 0, b[1]
        case _:
            return _ANY
    return _ANY if any(2**62 < abs(end) < math.inf for end in found) else found  # It may wrap around.


def _compared(how: ast.cmpop, a: Interval, b: Interval) -> Interval:
    tests = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
    if type(how) in tests:
        return _at_corners(lambda x, y: int(tests[type(how)](x, y)), a, b)
    differs = _truth(_binary(ast.Sub(), a, b))
    return {ast.NotEq: differs, ast.Eq: (1 - differs[1], 1 - differs[0])}.get(type(how), _EITHER)


def most_turns(program: Program, loops: tuple[str, ...], launch: Launch) -> dict[str, float]:
    """For each loop, by its `turn` variable. Infinite where only running the kernel can tell."""
    if not loops or launch.is_symbolic:
        return dict.fromkeys(loops, math.inf)
    return _most_turns(program, loops, launch)


@functools.lru_cache(maxsize=1024)
def _most_turns(program: Program, loops: tuple[str, ...], launch: Launch) -> dict[str, float]:
    bounds = _Bounds(program, loops, launch)
    bounds.run(program.body, dict(bounds.fixed))
    return bounds.turns


class _Bounds:
    """The size of an array along an axis is the value of "name.0", "name.1" and so on."""

    def __init__(self, program: Program, loops: tuple[str, ...], launch: Launch) -> None:
        self.program, self.left = program, _STATEMENTS_TO_SPEND
        self.turns: dict[str, float] = dict.fromkeys(loops, 0)
        known = dict(program.globals)
        for array, each in program.allocations.items():
            known[array] = (launch.shared_bytes // each.dtype.itemsize,) if each.is_dynamic else each.shape
        known |= dict(zip(program.parameters, launch.arguments, strict=True)) | launch.extents
        self.fixed: Values = {"cuda.laneid": (0, 31), "cuda.warpsize": (32, 32)}
        for key, value in known.items():
            if key in program.arrays:
                self.fixed |= {f"{key}.{k}": (n, n) for k, n in enumerate(getattr(value, "shape", value))}
            elif isinstance(value, int | np.integer):
                self.fixed[key] = int(value), int(value)
        for x in "xyz":
            blocks, threads = (launch.extents[f"cuda.{each}Dim.{x}"] for each in ("grid", "block"))
            counts = {"cuda.blockIdx": blocks, "cuda.threadIdx": threads, "grid": blocks * threads}
            self.fixed |= {f"{index}.{x}": (0, max(0, count - 1)) for index, count in counts.items()}
            self.fixed[f"gridsize.{x}"] = (max(1, blocks * threads),) * 2

    def run(self, block: Block, values: Values) -> bool:
        """Update the values, and say whether the block's end may be reached."""
        self.left -= len(block)
        for statement in block:
            match statement:
                case ast.Break() | ast.Return():
                    return False
                case ast.Assign([ast.Name(view)], value) if view in self.program.arrays:
                    values |= {f"{view}.{k}": size for k, size in enumerate(self.shape(value, values))}
                case ast.Assign([ast.Name(variable)], value) if self.program.dtypes[variable].kind in "biu":
                    values[variable] = self.value(value, values)
                case ast.If(test, body, orelse):
                    surely, maybe = _truth(self.value(test, values))
                    sides = [(side, dict(values)) for side in [body] * int(maybe) + [orelse] * (not surely)]
                    if not (ends := [own for side, own in sides if self.run(side, own)]):
                        return False
                    first, last = ends[0], ends[-1]  # A variable that one side leaves unset is not read.
                    values |= last | first
                    values |= {key: _either(first.get(key, v), v) for key, v in last.items() - first.items()}
                case ast.For() | ast.While():
                    self._loop(statement, values)
        return True

    def _loop(self, loop: Loop, values: Values) -> None:
        changing = assigned_in([loop])
        unknown: Values = dict.fromkeys(changing, _ANY)
        unknown |= {f"{each}.{k}": _SIZE for each in changing & self.program.arrays.keys() for k in range(8)}
        if (turn := turn_of(loop)) not in self.turns and isinstance(loop, ast.For):
            values |= unknown
            return
        breaks = jumps_out(loop.body, ast.Break)

        def is_loose(fewest: float, most: float) -> bool:
            return most > _MOST_IF_LOOSE and (breaks or most > 2 * fewest)

        if isinstance(loop, ast.For):
            start, stop, step = (self.value(bound, values) for bound in range_of(loop))
            if step[1] < 0:
                start, stop, step = (_binary(ast.Sub(), (0, 0), each) for each in (start, stop, step))
            spans = _binary(ast.Sub(), start, stop)
            most, fewest = (max(0, -end) for end in _binary(ast.FloorDiv(), spans, step))
            counter = _either(*(self.value(bound, values) for bound in range_of(loop)[:2]))
            if most:
                self.run(loop.body, values | unknown | {text(loop.target): counter})
        else:
            fewest, most, goes_on = 0, 0, True
            while goes_on and (test := _truth(self.value(loop.test, values)))[1]:
                before, fewest, most = dict(values), fewest + test[0], most + 1
                goes_on = self.run(loop.body, values)
                gives_up = is_loose(fewest, most) or most > _MOST_FOLLOWED or self.left < 0
                if goes_on and (gives_up or values == before):
                    most, goes_on = math.inf, False
                    self.run(loop.body, values | unknown)
        if isinstance(loop, ast.For) or breaks or fewest < most:  # Else it was followed to its very end.
            values |= unknown
        if turn in self.turns:
            self.turns[turn] = max(self.turns[turn], math.inf if is_loose(fewest, most) else most)

    def shape(self, view: ast.expr, values: Values) -> list[Interval]:
        kind = self.program.array_kind(view)
        ndim = kind.ndim or 0 if kind else 0
        match view:
            case ast.Name(array):
                return [values.get(f"{array}.{k}", _SIZE) for k in range(ndim)]
            case ast.Attribute(base, "T"):
                return self.shape(base, values)[::-1]
            case ast.Subscript(base, index) if not any(text(k) in ("...", "None") for k in indices(index)):
                sizes, parts = self.shape(base, values), indices(index)
                sliced = [(0, n[1]) for n, k in zip(sizes, parts, strict=False) if isinstance(k, ast.Slice)]
                if len(found := sliced + sizes[len(parts) :]) == ndim:
                    return found
        return [_SIZE] * ndim

    def value(self, node: ast.expr, values: Values) -> Interval:
        def of(part: ast.expr) -> Interval:
            return self.value(part, values)

        match node:
            case ast.Constant(int() as number):
                return int(number), int(number)
            case ast.Subscript(ast.Attribute(view, "shape"), ast.Constant(int() as axis)):
                return self.shape(view, values)[axis]
            case ast.Call(ast.Name("len"), [view]) if self.program.array_kind(view):
                return self.shape(view, values)[0]
            case ast.Attribute(view, "size"):
                total: Interval = (1, 1)
                for size in self.shape(view, values):
                    total = _at_corners(_multiply, total, size)
                return total if self.program.array_kind(view) else _ANY
            case ast.Name() | ast.Attribute():
                return values.get(text(node), _ANY)
            case ast.BinOp(left, how, right):
                is_whole = getattr(node, "dtype", np.dtype(int)).kind in "biu"
                return _binary(how, of(left), of(right)) if is_whole else _ANY
            case ast.UnaryOp(ast.USub(), operand):
                return _binary(ast.Sub(), (0, 0), of(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return _compared(ast.Eq(), of(operand), (0, 0))
            case ast.Compare(left, [how], [right]):
                return _compared(how, of(left), of(right))
            case ast.IfExp(_, first, second):
                return _either(of(first), of(second))
            case ast.BoolOp(how, parts) if getattr(node, "dtype", None) == np.dtype(bool):
                ends = zip(*(_truth(of(part)) for part in parts), strict=True)
                low, high = map(min if isinstance(how, ast.And) else max, ends)
                return low, high
            case ast.Call(ast.Name("min" | "max" as which), parts) if len(parts) > 1:
                low, high = map(min if which == "min" else max, zip(*map(of, parts), strict=True))
                return low, high
            case ast.Call(_, [part]) if callee(node) in ("int", "np.int32", "np.int64"):
                return of(part)
        if found := re.fullmatch(r"cuda\.(grid|gridsize)\(\w+\)(?:\[(\d)\])?", text(node)):
            return values[f"{found[1]}.{'xyz'[int(found[2] or 0)]}"]
        return _ANY
