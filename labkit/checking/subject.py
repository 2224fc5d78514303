"""The function under audit, seen as flat tensors in and flat tensors out."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from labkit.base.torch_internals import CustomCodeDetector
from labkit.checking.comparing import Tensors, copies, identical, same_shapes
from labkit.checking.structure import argument_names, function_name, named_tensors, refill
from labkit.checking.variation import describes_segments, variations

MAX_ELEMENTS = 1_000_000
ROWS = 6

InDims = tuple[int | None, ...]


class TooLarge(ValueError):
    pass


def require_small(tensors: Tensors, what: str) -> None:
    count = sum(tensor.numel() for tensor in tensors)
    if count > MAX_ELEMENTS:
        raise TooLarge(
            f"{what} hold {count:,} elements, but check takes at most {MAX_ELEMENTS:,}: it calls fn "
            "hundreds of times. Pass a small example, with odd sizes that all differ."
        )


def real_outputs(result: Any) -> tuple[Tensor, ...]:
    tensors = [tensor for _, tensor in named_tensors(result)]
    return tuple(torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors)


class Subject:
    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        reference: Callable[..., Any] | None,
        fixed: Sequence[int | str],
        differentiable: bool | None,
        backend: str,
    ) -> None:
        self.fn, self.args, self.reference = fn, args, reference
        self.differentiable, self.backend = differentiable, backend
        self.name = function_name(fn)
        self.argument_names = argument_names(fn, len(args))
        found = [
            (position, name, tensor)
            for position, argument in enumerate(args)
            for name, tensor in named_tensors(argument, self.argument_names[position])
        ]
        if not found:
            raise TypeError("check needs a tensor among fn's arguments, as in check(fn, torch.randn(5, 3)).")
        for _, name, tensor in found:
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
                raise TypeError(
                    f"{name} is a sparse, nested or meta tensor, but check needs dense ones. "
                    "Pass its parts (values and offsets, say) and rebuild it inside fn."
                )
        require_small([tensor for *_, tensor in found], "The arguments")
        self.names = [name for _, name, _ in found]
        self.inputs = copies([tensor for *_, tensor in found])
        self.device = next((t.device for t in self.inputs if t.device.type != "cpu"), torch.device("cpu"))

        labels = [
            {position, position - len(args), self.argument_names[position], name}
            for position, name, _ in found
        ]
        known = {*range(-len(args), len(args)), *self.argument_names, *self.names}
        for label in fixed:
            if not isinstance(label, int | str) or label not in known:
                raise ValueError(
                    f"fixed must hold positions below {len(args)} or names from {self.argument_names}, "
                    f"but it holds {label!r}."
                )
        self.notes: list[str] = []
        self.free: list[int] = []
        for index, (name, tensor) in enumerate(zip(self.names, self.inputs, strict=True)):
            if labels[index].intersection(fixed):
                continue
            if tensor.is_complex():
                self.notes.append(f"{name} is complex, so it was left alone.")
            elif describes_segments(name, tensor, self.inputs):
                self.notes.append(f"{name} looks like offsets or lengths, so it was left alone.")
            else:
                self.free.append(index)
        self.floats = [i for i in self.free if self.inputs[i].is_floating_point() and self.inputs[i].numel()]

        # Earlier rows fill these in for later ones.
        self.outputs: Tensors = ()
        self.output_names: list[str] = []
        self.smooth_outputs: list[int] = []
        self.backward_works = False
        self.patterns: list[InDims] = []

    def arguments(self, tensors: Tensors) -> tuple[Any, ...]:
        return refill(self.args, iter(tensors))

    def call(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return real_outputs(self.fn(*self.arguments(tensors)))

    def accepts(self, tensors: Tensors) -> bool:
        """Whether other inputs give results of the usual shapes, with no new NaNs or infinities."""
        try:
            outputs = self.call(*copies(tensors))
        except Exception:
            return False
        return same_shapes(outputs, self.outputs) and all(
            new.isfinite().sum() >= old.isfinite().sum()
            for new, old in zip(outputs, self.outputs, strict=True)
        )

    @cached_property
    def rows(self) -> list[list[Tensor]]:
        """Distinct, valid sets of inputs: the rows of every batch."""
        rows = [list(self.inputs) for _ in range(ROWS)]
        for index in self.free:
            given = self.inputs[index]
            for vary in variations(given.cpu()):
                generator = torch.Generator().manual_seed(index)
                values = [vary(given.cpu(), generator).to(given.device) for _ in rows]
                alone = [replaced(self.inputs, {index: value}) for value in values]
                together = [replaced(row, {index: value}) for row, value in zip(rows, values, strict=True)]
                if all(map(self.accepts, alone + together)):
                    rows = together
                    break
            if given.numel() and all(identical(row[index], rows[0][index]) for row in rows):
                self.notes.append(
                    f"No other valid values of {self.names[index]} were found: its rows are equal."
                )
        return rows

    def cast(self, tensors: Tensors, dtype: torch.dtype) -> list[Tensor]:
        return [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in tensors]

    @cached_property
    def takes_float64(self) -> bool:
        inputs = self.cast(self.inputs, torch.float64)
        return self.accepts(inputs) and all(
            output.dtype == torch.float64
            for output in self.call(*copies(inputs))
            if output.is_floating_point()
        )

    @cached_property
    def is_plain_torch(self) -> bool:
        """Whether every rule and derivative involved is torch's own."""
        inputs = copies(self.inputs)
        with CustomCodeDetector() as custom_code:
            self.call(*inputs)
        return not custom_code.found

    def gradient_names(self, indices: Sequence[int] | None = None) -> list[str]:
        return [f"the gradient of {self.names[index]}" for index in indices or self.floats]

    def text(self, function: str = "", tensors: Tensors | None = None) -> str:
        """A call in words, such as `vmap(f)(x: float32[3, 5], 2.0)`."""
        tensors = self.inputs if tensors is None else tensors
        shown = refill(self.args, (_Verbatim(_type_text(tensor)) for tensor in tensors))
        parts = []
        for name, given, value in zip(self.argument_names, self.args, shown, strict=True):
            if named_tensors(given):
                parts.append(f"{name}: {_plain(value)!r}")
            else:
                parts.append(f"{name}={_plain(value)!r}")
        return f"{function or self.name}({', '.join(parts)})"

    def vmap_text(self, dims: InDims, function: str = "") -> str:
        filled = refill(self.args, iter(dims))
        shown = [_plain(d) if named_tensors(a) else None for a, d in zip(self.args, filled, strict=True)]
        option = "" if all(dim == 0 for dim in shown) else f", in_dims={tuple(shown)}"
        return f"vmap({function or self.name}{option})"


def replaced(tensors: Tensors, changes: Mapping[int, Tensor]) -> list[Tensor]:
    return [changes.get(index, tensor) for index, tensor in enumerate(tensors)]


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def _type_text(tensor: Tensor) -> str:
    strides = "" if tensor.is_contiguous() else f" with strides {tensor.stride()}"
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides}"


def _plain(value: Any) -> Any:
    """`value` with each object shown by its type, since a repr may hold an address."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value] if isinstance(value, list) else tuple(map(_plain, value))
    simple = value is None or isinstance(value, int | float | str | torch.dtype)
    return value if simple else _Verbatim(f"<{type(value).__name__}>")
