"""Working out varying addresses in 32 bits, where numba uses 64. That halves the vectors, and AVX2 cannot
multiply the wide ones at all.

It is right while no array spans 2 GiB: an element's distance from the first then survives any overflow.
"""

import math

from labkit.runtime.cpu.widening.graph import Block, Value, constant, signed
from labkit.runtime.cpu.widening.shapes import Shapes, arithmetic_op


class _Narrower:
    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.low_halves: dict[Value, Value] = {}
        # New instructions, by the one that they go after.
        self.added: dict[Value, list[Value]] = {}

    def _add(self, after: Value, op: str, *args: Value) -> Value:
        self.added.setdefault(after, []).append(value := Value(op, "i32", list(args), line=after.line))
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
            elif is_linear and not self.shapes[value]:
                found = self._add(value, op, *map(self.low_half, value.args))
            else:
                found = self._add(value, "trunc", value)
            self.low_halves[value] = found
        return self.low_halves[value]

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
    """Returns whether there were any."""
    narrower, done = _Narrower(shapes), dict[Value, Value | None]()
    for access in (value for block in blocks for value in block.body):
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
    return any(done.values())
