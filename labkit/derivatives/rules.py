"""The derivative of each operation. Both modes read this one table."""

import ast
import functools
import math
from collections.abc import Callable

import numpy as np

from labkit.derivatives.dtypes import dtype_of
from labkit.derivatives.program import Unsupported
from labkit.derivatives.syntax import callee, expression, literal, names_in, negated, text

# For y = f(a, b, c): what a change `t` in each argument adds to y. None where it adds nothing.
# `typed` gives a constant the precision of y.
_SLOPES: dict[str, tuple[str | None, ...]] = {
    "Add": ("t", "t"),
    "Sub": ("t", "-t"),
    "UAdd": ("t",),
    "USub": ("-t",),
    "Mult": ("t * b", "t * a"),
    "Div": ("t / b", "-t * y / b"),
    "Mod": ("t", "-t * (a // b)"),
    "fmod": ("t", "-t * (a - y) / b"),
    "remainder": ("t", "-t * (a - y) / b"),
    "fma": ("t * b", "t * a", "t"),
    "pow": ("t * b * a ** (b - ONE) if b != ZERO else ZERO", "t * y * math.log(a) if a != ZERO else ZERO"),
    "sqrt": ("t / (TWO * y)",),
    "rsqrt": ("-t * y / (TWO * a)",),
    "cbrt": ("t / (typed(3) * y * y)",),
    "hypot": ("t * a / y if y != ZERO else ZERO", "t * b / y if y != ZERO else ZERO"),
    "exp": ("t * y",),
    "exp2": (f"t * y * typed({math.log(2)})",),
    "exp10": (f"t * y * typed({math.log(10)})",),
    "expm1": ("t * math.exp(a)",),
    "log": ("t / a",),
    "log2": (f"t / (a * typed({math.log(2)}))",),
    "log10": (f"t / (a * typed({math.log(10)}))",),
    "log1p": ("t / (ONE + a)",),
    "sin": ("t * math.cos(a)",),
    "cos": ("-t * math.sin(a)",),
    "tan": ("t * (ONE + y * y)",),
    "asin": ("t / math.sqrt((ONE - a) * (ONE + a))",),
    "acos": ("-t / math.sqrt((ONE - a) * (ONE + a))",),
    "atan": ("t / (ONE + a * a)",),
    "atan2": (
        "t * b / (a * a + b * b) if a != ZERO or b != ZERO else ZERO",
        "-t * a / (a * a + b * b) if a != ZERO or b != ZERO else ZERO",
    ),
    "sinh": ("t * math.cosh(a)",),
    "cosh": ("t * math.sinh(a)",),
    "tanh": ("t * (ONE - y * y)",),
    "asinh": ("t / math.hypot(a, ONE)",),
    "acosh": ("t / math.sqrt((a - ONE) * (a + ONE))",),
    "atanh": ("t / ((ONE - a) * (ONE + a))",),
    "erf": (f"t * typed({2 / math.sqrt(math.pi)}) * math.exp(-a * a)",),
    "erfc": (f"-t * typed({2 / math.sqrt(math.pi)}) * math.exp(-a * a)",),
    "gamma": ("t * y * digamma(a)",),
    "lgamma": ("t * digamma(a)",),
    "degrees": ("math.degrees(t)",),
    "radians": ("math.radians(t)",),
    "ldexp": ("math.ldexp(t, b)", None),
    "nextafter": ("t", None),
    "modf[0]": ("t",),
    "frexp[0]": ("math.ldexp(t, np.int32(-math.frexp(a)[1]))",),
    "float": ("t",),
    "float16": ("t",),
    "float32": ("np.float32(t)",),
    "float64": ("np.float64(t)",),
    **{
        shuffle: (None, f"cuda.{shuffle}(a, t, c)", None)
        for shuffle in ("shfl_sync", "shfl_up_sync", "shfl_down_sync", "shfl_xor_sync")
    },
}
# Each has an infinite slope somewhere. There, no change in the argument means no change in the result.
_STEEP = {"sqrt", "cbrt", "pow", "asin", "acos", "acosh"}
_CHOICES = {"abs", "copysign", "min", "max", "selp"}

# These are constant between their jumps.
STEPS = {"floor", "ceil", "trunc", "round", "rint", "modf[1]", "FloorDiv", "type"}

_ALIASES = {
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{"Pow": "pow", "power": "pow", "fabs": "abs", "absolute": "abs"},
    **{"deg2rad": "radians", "rad2deg": "degrees"},
    **{"fmin": "min", "minimum": "min", "fmax": "max", "maximum": "max", "tgamma": "gamma", "divide": "Div"},
}
KNOWN = _SLOPES.keys() | _CHOICES | STEPS

Slope = Callable[[ast.expr], ast.expr]


@functools.lru_cache(maxsize=4096)
def operation(node: ast.expr) -> tuple[str, list[ast.expr]]:
    """An operation's name in the table, and its arguments. The name is "" for anything else."""
    match node:
        case ast.BinOp(left, operator, right):
            name, arguments = type(operator).__name__, [left, right]
        case ast.UnaryOp(operator, operand):
            name, arguments = type(operator).__name__, [operand]
        case ast.Subscript(ast.Call() as call, index) if callee(call) in ("math.modf", "math.frexp"):
            name, arguments = f"{operation(call)[0]}[{text(index)}]", call.args
        case ast.Call(ast.Call(ast.Name("type")), arguments):
            name = "cast"
        case ast.Call(_, arguments, []):
            owner, _, name = callee(node).rpartition(".")
            if owner == "cuda.libdevice":  # Such as fast_expf.
                name = name.removeprefix("fast_")
                name = name[:-1] if name[:-1] in KNOWN | _ALIASES.keys() and name[-1] == "f" else name
            elif owner not in ("", "math", "np", "cuda"):
                name = ""
        case _:
            name, arguments = "", []
    return _ALIASES.get(name, name), arguments


def as_choice(node: ast.expr) -> ast.IfExp | None:
    """An expression that picks one of its arguments, as `a if test else b`. This settles the kinks."""
    name, arguments = operation(node)
    if any(dtype_of(part).kind == "c" for part in (node, *arguments)):
        raise Unsupported(f"`{text(node)}` takes complex numbers. Keep the two parts in two variables")
    parts = dict(zip("abc", arguments, strict=False))
    match node:
        case ast.IfExp():
            return node
        case ast.BoolOp(operator, [first, *others]):
            rest = others[0] if len(others) == 1 else ast.BoolOp(operator, others)
            return ast.IfExp(first, *((rest, first) if isinstance(operator, ast.And) else (first, rest)))
        case ast.Subscript(ast.Tuple([*others, last]), index):
            for k, item in reversed(list(enumerate(others))):
                template = "item if index == k or index == back else last"
                last = expression(template, item=item, index=index, k=k, back=k - len(others) - 1, last=last)
            return last if isinstance(last, ast.IfExp) else ast.IfExp(ast.Constant(True), last, last)
    if name == "selp":
        return ast.IfExp(*arguments)
    if name == "abs":
        return expression("a if a > ZERO else -a if a < ZERO else ZERO", **parts)
    if name == "copysign":
        return expression("abs(a) if math.copysign(ONE, b) > ZERO else -abs(a)", **parts)
    if name in ("min", "max") and len(arguments) > 1:
        *others, b = arguments
        a = others[0] if len(others) == 1 else ast.Call(node.func, others, [])  # type: ignore[attr-defined]
        test = "a <= b" if name == "min" else "a >= b"
        if names_in(b) and not text(b).isupper() and dtype_of(b).kind == "f":  # On CUDA they drop a NaN.
            test += " or math.isnan(wide)"
        return expression(f"a if {test} else b", a=a, b=b, wide=_widened(b))
    return None


def slopes(node: ast.expr, result: ast.expr) -> list[tuple[ast.expr, Slope]]:
    """Each argument, and a function from its change to the result's. `result` holds the value."""
    name, arguments = operation(node)
    templates = ("t",) if name == "cast" else _SLOPES.get(name)
    if templates is None or len(templates) != len(arguments):
        what = callee(node) or text(node)
        hint = ". If it is a device function, its source could not be read" if what.isidentifier() else ""
        raise Unsupported(f"it knows no derivative for `{what}`{hint}")
    cast = "np.float32" if dtype_of(node) in (np.float16, np.float32) else "np.float64"
    if name == "pow":
        templates = (_power_slope(arguments[1], cast), templates[1])
    parts = dict(zip("yabc", [_widened(result, node), *map(_widened, arguments)], strict=False))

    def slope(template: str, t: ast.expr) -> ast.expr:
        template = template.replace("typed(", f"{cast}(")
        change = negated(t) if template.startswith("-t") else t
        found = expression(template.removeprefix("-"), t=change, **parts)
        if name in _STEEP and not (name == "pow" and "math.log" not in template and _is_smooth(arguments[1])):
            return expression("found if nonzero(t) else ZERO", found=found, t=t)
        return found

    pairs = zip(arguments, templates, strict=True)
    return [(argument, functools.partial(slope, template)) for argument, template in pairs if template]


def _widened(value: ast.expr, like: ast.expr | None = None) -> ast.expr:
    """A float16 primal is rounded as the kernel rounds it, but slopes are worked out in float32."""
    return expression("np.float32(value)", value=value) if dtype_of(like or value) == np.float16 else value


def _is_smooth(exponent: ast.expr) -> bool:
    return (literal(exponent) or 0) >= 1


def _power_slope(exponent: ast.expr, cast: str) -> str | None:
    """float32 ** int is float32, but float32 * int is float64, so a whole exponent is cast."""
    n = literal(exponent)
    if n is None:
        whole = f"t * {cast}(b) * a ** (b - 1) if b != 0 else ZERO"
        return whole if dtype_of(exponent).kind in "biu" else _SLOPES["pow"][0]
    return {0: None, 1: "t", 2: "t * TWO * a"}.get(n, f"t * {cast}({n}) * a ** {n - 1}")
