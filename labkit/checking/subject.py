"""The function under audit, seen as flat tensors in and flat tensors out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from labkit.base.comparing import identical
from labkit.base.torch_internals import CustomCodeDetector
from labkit.base.trees import map_tensors, named_tensors, tensors_in
from labkit.checking.autodiff import gradient_of
from labkit.checking.naming import argument_names, function_name, value_text
from labkit.checking.tensors import TensorFunction, Tensors, cast, copies, replaced, same_shapes, seeded
from labkit.checking.variation import describes_segments, nudge, variations
from labkit.checking.verdicts import BadCall, Verdict

MAX_ELEMENTS = 1_000_000
SAMPLES = 6

InDims = tuple[int | None, ...]


def require_small(tensors: Tensors, what: str) -> None:
    if (count := sum(tensor.numel() for tensor in tensors)) > MAX_ELEMENTS:
        raise BadCall(
            f"{what} hold {count:,} elements, but check takes at most {MAX_ELEMENTS:,}: it calls fn "
            "hundreds of times. Pass a small example, with odd sizes that all differ."
        )


def real_and_dense(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    dense = [t if t.layout in (torch.strided, torch.jagged) else t.to_dense() for t in tensors]
    return tuple(torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in dense)


class Subject:
    def __init__(
        self,
        fn: Callable[..., object],
        args: tuple[object, ...],
        reference: Callable[..., object] | None,
        fixed: Sequence[int | str],
        differentiable: bool | None,
        backend: str,
    ) -> None:
        self.fn, self.args, self.reference = fn, args, reference
        self.differentiable, self.backend = differentiable, backend
        self.name, self.argument_names = function_name(fn), argument_names(fn, len(args))
        found = [named_tensors(*pair) for pair in zip(args, self.argument_names, strict=True)]
        tensors = {name: tensor for parts in found for name, tensor in parts.items()}
        _require_dense_and_small(tensors)
        self.names, self.inputs = list(tensors), copies(list(tensors.values()))
        self.device = next((t.device for t in self.inputs if t.device.type != "cpu"), torch.device("cpu"))

        known = {*range(-len(args), len(args)), *self.argument_names, *self.names}
        for label in fixed:
            if not isinstance(label, int | str) or label not in known:
                raise ValueError(
                    f"fixed must hold positions below {len(args)} or names from {self.argument_names}, "
                    f"but it holds {label!r}."
                )
        self.fixed = {self.argument_names[label] if isinstance(label, int) else label for label in fixed}
        for argument, parts in zip(self.argument_names, found, strict=True):
            self.fixed.update(parts if argument in self.fixed else ())
        self.notes: list[str] = []
        self.free = [
            index for index, name in enumerate(self.names) if self._may_vary(name, self.inputs[index])
        ]
        self.floats = [i for i in self.free if self.inputs[i].is_floating_point() and self.inputs[i].numel()]

        # Earlier checks fill these in for later ones.
        self.outputs: Tensors = ()
        self.output_names: list[str] = []
        self.smooth_outputs: list[int] = []
        self.backward_works = self.has_sparse_gradient = self.launches_kernels = False
        self.patterns: list[InDims] = []
        self.refusals: list[Verdict] = []

    def _may_vary(self, name: str, tensor: Tensor) -> bool:
        if name in self.fixed:
            return False
        if tensor.is_complex() or describes_segments(name, tensor, self.inputs):
            reason = "is complex" if tensor.is_complex() else "looks like offsets or lengths"
            self.notes.append(f"{name} {reason}, so it was left alone.")
            return False
        return True

    def arguments(self, parts: Sequence[object]) -> tuple[object, ...]:
        """The arguments as given, with `parts` in place of their tensors."""
        remaining = iter(parts)
        return tuple(
            next(remaining) if isinstance(given, Tensor) else map_tensors(lambda _: next(remaining), given)
            for given in self.args
        )

    def call(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        result = self.fn(*self.arguments(tensors))
        return real_and_dense([result] if isinstance(result, Tensor) else tensors_in(result))

    def smooth(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """`call`, with only the outputs that carry gradients."""
        return self.with_gradients(self.call(*tensors))

    def with_gradients(self, outputs: Tensors) -> tuple[Tensor, ...]:
        return tuple(outputs[index] for index in self.smooth_outputs)

    def gradients(self, *tensors: Tensor) -> Tensors:
        """Those of every floating input, by ordinary autograd, under fixed random weights."""
        return gradient_of(self.smooth, self.floats)(*tensors)

    def weighted_gradients(self, way: Callable[..., TensorFunction], *tensors: Tensor) -> Tensors:
        """The weights follow the inputs, so that they too can be strided, batched or shared."""
        count = len(self.inputs)
        return way(self.smooth, self.floats, tensors[count:])(*tensors[:count])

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

    @contextmanager
    def deferring_refusals(self) -> Iterator[None]:
        """Let a check go on to its other cases, since a wrong value there outranks a refusal here."""
        try:
            yield
        except Verdict as verdict:
            if verdict.status != "unsupported":
                raise
            self.refusals.append(verdict)

    @cached_property
    def samples(self) -> list[list[Tensor]]:
        """Distinct, valid sets of inputs, from which every batch is made."""
        samples = [list(self.inputs) for _ in range(SAMPLES)]
        for index in self.free:
            given = self.inputs[index]
            for vary in variations(given.cpu()):
                generator = seeded(index)
                changes = [{index: vary(given.cpu(), generator).to(given.device)} for _ in samples]
                together = list(map(replaced, samples, changes))
                alone = [replaced(self.inputs, change) for change in changes if index != self.free[0]]
                if all(map(self.accepts, alone + together)):
                    samples = together
                    break
            if given.numel() and all(identical(sample[index], samples[0][index]) for sample in samples):
                name = self.names[index]
                self.notes.append(f"No other valid values of {name} were found: its samples are equal.")
        return samples

    @cached_property
    def takes_float64(self) -> bool:
        inputs = cast(self.inputs, torch.float64)
        return self.accepts(inputs) and all(
            output.dtype == torch.float64
            for output in self.call(*copies(inputs))
            if output.is_floating_point()
        )

    @cached_property
    def generic_points(self) -> list[list[Tensor]]:
        """Inputs near the given ones and near a varied sample, in float64 if possible, and off any kink."""
        generator, points = seeded(0), []
        for start in (self.inputs, self.samples[0]):
            point = cast(start, torch.float64) if self.takes_float64 else list(start)
            for index in self.floats:
                for size in (2e-2, 1e-3, 1e-5):
                    moved = replaced(point, {index: nudge(point[index], size, generator)})
                    if self.accepts(moved):
                        point = moved
                        break
            points.append(point)
        return points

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
        """A call in words, such as `vmap(f)(x: float32[3, 5], p=2.0)`."""
        values = self.arguments(self.inputs if tensors is None else tensors)
        parts = (
            f"{name}{': ' if tensors_in(value) else '='}{value_text(value)}"
            for name, value in zip(self.argument_names, values, strict=True)
        )
        return f"{function or self.name}({', '.join(parts)})"

    def vmap_text(self, dims: InDims, function: str = "") -> str:
        shown = tuple(
            d if tensors_in(a) else None for a, d in zip(self.args, self.arguments(dims), strict=True)
        )
        option = "" if all(dim == 0 for dim in shown) else f", in_dims={value_text(shown)}"
        return f"vmap({function or self.name}{option})"


def _require_dense_and_small(tensors: dict[str, Tensor]) -> None:
    if not tensors:
        raise TypeError("check needs a tensor among fn's arguments, as in check(fn, torch.randn(5, 3)).")
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise TypeError(
                f"{name} is a sparse, nested or meta tensor, but check needs dense ones. "
                "Pass its parts (values and offsets, say) and rebuild it inside fn."
            )
    require_small(list(tensors.values()), "The arguments")
