"""The derivatives of an op that has registered none."""

from collections.abc import Sequence
from typing import Any


def backward(op: Any, inputs: Sequence[Any], grads: Sequence[Any], needs: Sequence[bool]) -> Sequence[Any]:
    raise NotImplementedError(f"op {op.name} has no backward. Give it one with register_backward.")


def jvp(op: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
    raise NotImplementedError(f"op {op.name} has no forward-mode derivative. Give it one with register_jvp.")
