"""Working out varying addresses in 32 bits, where numba uses 64. That halves the vectors, and AVX2 cannot
multiply the wide ones at all.

It is right while no array spans 2 GiB: an element's distance from the first then survives any overflow.
"""

import math

from labkit.runtime.cpu.widening.graph import Block, Value, constant, signed
from labkit.runtime.cpu.widening.shapes import Shapes, arithmetic_op, is_uniform

_SMALL = 2**29


def _unwrapped(index: Value) -> Value:
    """The index as it was before a negative one was wrapped round."""
    wraps = index.op == "select" and index.args[1].is_rare and index.args[1].args[0] is index.args[2]
    return index.args[2] if wraps else index


def _is_nearly_32_bit(value: Value) -> bool:
    if arithmetic_op(value) == "add" and abs(value.args[1].number or _SMALL) < _SMALL:
        value = value.args[0]
    return arithmetic_op(value) == "sext" and value.args[0].type == "i32"


class _Narrower:
    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.low_halves: dict[Value, Value] = {}
        # New instructions, by the one that they go after.
        self.added: dict[Value, list[Value]] = {}

    def _add(self, after: Value, op: str, *args: Value, type: str = "i32", detail: str = "") -> Value:
        self.added.setdefault(after, []).append(value := Value(op, type, list(args), detail, line=after.line))
        return value

    def low_half(self, value: Value) -> Value:
        if value.number is not None:
            return constant("i32", signed(value.number, 32))
        if value.op == "constant":
            return constant("i32", f"trunc (i64 {value.detail} to i32)")
        if value not in self.low_halves:
            op = arithmetic_op(value)
            is_linear = op in ("add", "sub", "mul") or (op == "shl" and 0 < (value.args[1].number or 0) < 32)
            if op in ("sext", "zext") and value.args[0].type == "i32":
                found = value.args[0]
            elif _unwrapped(value) is not value and not self.shapes[value]:
                # Its guard lets an index through only if it is small.
                index, size = map(self.low_half, value.args[1].args)
                is_negative = self._add(value, "icmp", index, constant("i32", 0), type="i1", detail="slt")
                found = self._add(value, "select", is_negative, self._add(value, "add", index, size), index)
            elif is_linear and not self.shapes[value]:
                found = self._add(value, op, *map(self.low_half, value.args))
            else:
                found = self._add(value, "trunc", value)
            self.low_halves[value] = found
        return self.low_halves[value]

    def shorten(self, guard: Value) -> None:
        """Give a bounds check a quicker test to try first: that the index as given is in range."""
        test = guard.args[0]
        if test.op != "icmp" or test.detail != ("ult" if guard.detail == "true" else "uge"):
            return
        index, size = _unwrapped(test.args[0]), test.args[1]
        if index.type != "i64" or self.shapes[index] or not is_uniform(self.shapes[size]):
            return
        if _is_nearly_32_bit(index):
            size = self._add(test, "call", size, constant("i64", _SMALL), type="i64", detail="@llvm.umin.i64")
            index, size = self.low_half(index), self._add(test, "trunc", size)
        guard.args.append(self._add(test, "icmp", index, size, type="i1", detail="ult"))

    def address(self, pointer: Value) -> Value | None:
        steps, start = [], pointer
        while start.op == "gep":
            steps.append(start)
            start = start.args[0]
        if start.op not in ("load", "parameter", "alloca", "constant") or not self.shapes[start]:
            return None
        scale = math.gcd(8, *(step.scale * (step.args[1].number or 1) for step in steps))
        # Uniform terms first, so that they add up as scalars.
        terms = []
        for step in sorted(steps, key=lambda step: not self.shapes[step.args[1]]):
            if (number := step.args[1].number) is not None:
                terms.append(constant("i32", signed(number * step.scale // scale, 32)))
            else:
                factor = constant("i32", signed(step.scale // scale, 32))
                term = self.low_half(step.args[1])
                terms.append(term if factor.number == 1 else self._add(pointer, "mul", term, factor))
        total = terms[0]
        for term in terms[1:]:
            total = self._add(pointer, "add", total, term)
        narrow = Value("gep", "ptr", [start, total], scale=scale)
        self.added.setdefault(pointer, []).append(narrow)
        return narrow


def narrow_addresses(blocks: list[Block], shapes: Shapes) -> bool:
    """Returns whether anything has changed."""
    narrower, done = _Narrower(shapes), dict[Value, Value | None]()
    for access in (value for block in blocks for value in block.body):
        if access.op == "guard":
            narrower.shorten(access)
        if access.op in ("load", "store", "atomicrmw"):
            position = int(access.op == "store")
            if (pointer := access.args[position]).op == "gep" and not shapes[pointer]:
                if pointer not in done:
                    done[pointer] = narrower.address(pointer)
                access.args[position] = done[pointer] or pointer
    for block in blocks:
        first = [new for phi in block.phis for new in narrower.added.get(phi, ())]
        block.body = first + [new for old in block.body for new in (old, *narrower.added.get(old, ()))]
    for block in blocks:  # Nothing may follow a wait in its block.
        while any(value.op == "wait" for value in block.body) and not block.wait:
            block.targets[0].body.insert(0, block.body.pop())
    return bool(narrower.added)


def defer_long_checks(blocks: list[Block], shapes: Shapes) -> None:
    """What only a guard's second test and its failure need is worked out there, and so hardly ever."""
    needed = {value for block in blocks for value in block.reads(of_body=False)}
    for value in (value for block in reversed(blocks) for value in reversed(block.body)):
        if value.op == "guard":
            needed.add(value.args[-1])
        elif value in needed or value.op not in ("sext", "add", "select", "icmp") or shapes[value]:
            needed.update(value.args)
        else:
            value.is_cold = True
