"""`op`, and the object that it makes of a kernel."""

import dataclasses
import inspect
import pickle
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from labkit.base import torch_internals as internals
from labkit.base.explaining import quote_caller
from labkit.base.numba_internals.functions import Jitted, jit_option, python_function
from labkit.kernel import Bindings, Follower, Reading
from labkit.wiring import differentiating, generated, registry
from labkit.wiring.batch import ONE_SAMPLE
from labkit.wiring.calling import call_op, call_plain
from labkit.wiring.definition import Definition
from labkit.wiring.execution import SIXTEEN_BIT, LaunchPlan, plan
from labkit.wiring.rules import Rule, Rules, Values
from labkit.wiring.specialising import arrange, specialised

F = TypeVar("F", bound=Callable[..., Any])

_NUMBERS = (int, float, complex, np.number, np.bool_, torch.SymInt, torch.SymFloat, torch.SymBool)
_CONSTANTS = "is a constant, so it must be an int, a float, a bool, a dtype or a tuple of those"
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, bool, int, float, np.float32, np.float64}


def op(
    *,
    outputs: Callable[..., Any],
    grid: Callable[..., Any] | None = None,
    autocast: Sequence[str] = (),
    constants: Sequence[str] = (),
) -> Callable[[Jitted], "Op"]:
    """Make a torch op of a `@cuda.jit` kernel that is written for one sample.

    The op takes tensors, numbers, None and tuples of those, by position or by the kernel's names for them.
    The kernel takes those and then the outputs. The op batches under `torch.vmap` in one launch, and works
    with autograd, autocast and `torch.compile`.

    Args:
        outputs: takes the inputs, and makes one sample's outputs: a tensor, or a tuple or list of them.
            What they hold is the kernel's starting value. Its defaults are the op's.
        grid: takes the inputs, and gives `(blocks, threads)` or `(blocks, threads, shared_bytes)`.
            By default it covers what the kernel indexes by `cuda.grid`.
        autocast: the names of the inputs that take an autocast region's dtype.
            Other 16-bit inputs become float32 there.
        constants: the names of the inputs that are fixed when the kernel compiles, so that they can size
            an array: ints, floats, bools, dtypes, and tuples of those.

    >>> import labkit, torch
    >>> from numba import cuda
    >>> @labkit.op(outputs=lambda table, index: table.new_empty(index.shape))
    ... @cuda.jit
    ... def take(table, index, out):
    ...     i = cuda.grid(1)
    ...     if i < index.size:
    ...         out[i] = table[index[i]]
    >>> tables = torch.tensor([[1.0, 2, 3], [10, 20, 30]])
    >>> torch.vmap(take, in_dims=(0, None))(tables, torch.tensor([2, 0])).tolist()
    [[3.0, 1.0], [30.0, 10.0]]
    """
    module = sys._getframe(1).f_globals.get("__name__", "__main__")
    return lambda kernel: Op(kernel, outputs, grid, autocast, constants, module)


class Op:
    """A kernel wired into torch. `labkit.op` makes one, and `.kernel` is the kernel as it was written."""

    def __init__(
        self,
        kernel: Jitted,
        outputs: Callable[..., Any],
        grid: Callable[..., Any] | None,
        autocast: Sequence[str],
        constants: Sequence[str],
        module: str,
    ) -> None:
        function = python_function(kernel)
        if function is None or "cuda" not in type(kernel).__module__ or jit_option(kernel, "device"):
            raise TypeError(f"op needs a kernel, but got {kernel!r}. Put @cuda.jit below @labkit.op(...).")
        self.kernel, self.outputs, self.grid = kernel, outputs, grid
        self.name = self.__name__ = self.__qualname__ = function.__name__
        self.__module__, self.__doc__ = module, function.__doc__
        self.parameters = tuple(inspect.getfullargspec(function).args)
        if not callable(outputs) or not (grid is None or callable(grid)):
            raise TypeError(
                f"`outputs` and `grid` of op {self.name} must be functions of its inputs, but are "
                f"{outputs!r} and {grid!r}. For example, outputs=torch.empty_like, grid=lambda x: (4, 128)."
            )
        self.autocast, self.constants = self._known("autocast", autocast), self._known("constants", constants)
        self._defaults = self._find_defaults()
        self._follow(Rules())
        self.key = registry.register(self)

    def _known(self, option: str, given: Sequence[str]) -> tuple[str, ...]:
        names = (given,) if isinstance(given, str) else tuple(given)
        if unknown := [name for name in names if name not in self.parameters]:
            raise ValueError(
                f"{option} names {unknown[0]!r}, but {self.name} takes ({', '.join(self.parameters)})."
            )
        return names

    def _find_defaults(self) -> dict[int, inspect.Parameter]:
        is_pythons = inspect.isfunction(self.outputs) or inspect.ismethod(self.outputs)
        own = list(inspect.signature(self.outputs).parameters.values()) if is_pythons else []
        return {
            position: each
            for position, each in enumerate(own[: len(self.parameters) - 1])
            if each.default is not each.empty and each.kind is not each.KEYWORD_ONLY
        }

    def _follow(self, rules: Rules) -> None:
        def define(readings: list[Reading], bindings: Bindings) -> Definition:
            kernel, outputs, grid = readings
            # `outputs` counts too, or torch.compile's own cache would keep a graph for its old dtypes.
            key = f"{self.key} {kernel.fingerprint} {outputs.fingerprint[:12]}{grid.fingerprint[:12]}"
            is_pure = outputs.is_portable and grid.is_portable
            functions = outputs.kernel, grid.kernel
            return Definition(self.name, key, kernel, bindings, *functions, rules, differentiating, is_pure)

        self.rules, self.definition = rules, Follower([self.kernel, self.outputs, self.grid], define).current

    def register_backward(self, function: F) -> F:
        """Use `function(inputs, outputs, grads)` as the backward, in place of the generated one.

        It is torch code for one sample, may call ops, and returns a gradient or None for each input.
        If it has a parameter called `needs`, that gets a bool for each input: whether its gradient is wanted.
        """
        return self._register(function, backward=Rule("backward", self.name, function))

    def register_jvp(self, function: F) -> F:
        """Use `function(inputs, outputs, tangents)` for forward mode. It returns the outputs' tangents."""
        return self._register(function, jvp=Rule("jvp", self.name, function))

    def register_cpu(self, function: F) -> F:
        """On CPU tensors, let `function(batch, *inputs, *outputs)` fill the outputs in place of the kernel.

        It gets the whole batch at once (see `Batch`), and may return NotImplemented to leave a call alone.
        """
        return self._register(function, cpu=function)

    def register_launch(self, function: F) -> F:
        """As `register_cpu`, on any device: it may lay out arrays and choose kernels for `batch.launch`."""
        return self._register(function, launch=function)

    def register_validation(self, function: F) -> F:
        """Run `function(*inputs)` before each launch, unless the op is called with `validate=False`.

        It may read values, also under vmap and torch.compile. Each vmap adds a leading axis to each tensor.
        """
        return self._register(function, validation=function)

    def backward_kernel(self, *inputs: Any, wrt: Sequence[str] | None = None) -> Jitted:
        """The generated backward for inputs like these, as a kernel. `.source` is its text.

        It takes the inputs, each output's gradient, zeros for the gradient of each input named in `wrt` (by
        default, every floating-point tensor), and any scratch. `.plan(*inputs, *grads)` gives its launch.
        """
        return generated.kernel(generated.backward_op, *self.bind(inputs, {}), wrt)

    def jvp_kernel(self, *inputs: Any, wrt: Sequence[str] | None = None) -> Jitted:
        """As `backward_kernel`, for forward mode.

        It takes the inputs, their tangents, the outputs, zeros for the outputs' tangents, and any scratch.
        """
        return generated.kernel(generated.jvp_op, *self.bind(inputs, {}), wrt)

    def plan(self, *inputs: Any, **keywords: Any) -> LaunchPlan:
        """One sample's launch for these inputs, with fresh outputs. Nothing is launched."""
        definition, leaves = self.bind(inputs, keywords)
        leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        starts = definition.starting_outputs(leaves)
        outputs = [start.detach().clone(memory_format=torch.contiguous_format) for start in starts]
        return plan(definition, ONE_SAMPLE, leaves, outputs)

    def _register(self, function: F, **rule: Any) -> F:
        self._follow(dataclasses.replace(self.rules, **rule))
        return function

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        """`validate=False` skips what `register_validation` was given."""
        if torch.compiler.is_dynamo_compiling():
            return _in_graph(self.key, getattr(_versions, self.key), *inputs, **keywords)
        if has_torch_function(inputs):
            return handle_torch_function(self, inputs, *inputs, **keywords)
        is_simple = not (keywords or self._defaults or self.constants)
        if is_simple and _PLAIN_TYPES.issuperset(map(type, inputs)) and internals.call_is_plain(inputs):
            definition = self.definition()
            return definition.packed(call_plain(definition, inputs, True))
        return self._call(inputs, keywords)

    @torch.compiler.disable  # After a graph break, Dynamo would otherwise trace into NumPy and numba.
    def _call(self, inputs: Values, keywords: dict[str, Any]) -> Any:
        validate = "validate" in self.parameters or keywords.pop("validate", True)
        definition, leaves = self.bind(inputs, keywords)
        call = call_plain if internals.call_is_plain(leaves) else call_op
        return definition.packed(call(definition, leaves, validate))

    def bind(self, inputs: Values, keywords: Mapping[str, Any]) -> tuple[Definition, Values]:
        """The op as it is now, in the form for these inputs, and the tensors and numbers to call it on."""
        definition = self.definition()
        if keywords or self._defaults:
            inputs = self._in_order(inputs, keywords)
        if self.constants or not _PLAIN_TYPES.issuperset(map(type, inputs)) or internals.autocast_is_on():
            arrangements, leaves = [], []
            for name, value in zip(definition.names(len(inputs)), inputs, strict=True):
                own: list[Any] = []
                try:
                    arrangements.append(arrange(value, name in self.constants, own))
                except TypeError as error:
                    raise self._refusal(name, _CONSTANTS, f"a {error}") from None
                leaves += [self._taken(name, leaf) for leaf in own]
            return specialised(definition, tuple(arrangements)), leaves
        for position, value in enumerate(inputs):
            if isinstance(value, Tensor) and not _is_dense(value):
                self._taken(definition.names(len(inputs))[position], value)
        return definition, inputs

    def _in_order(self, inputs: Values, keywords: Mapping[str, Any]) -> list[Any]:
        given = {position: each.default for position, each in self._defaults.items()}
        given.update(enumerate(inputs))
        for name, value in keywords.items():
            if name not in self.parameters[len(inputs) : -1]:
                problem = "twice" if name in self.parameters[: len(inputs)] else "but has no such input"
                raise TypeError(self._mistake(f"got `{name}` {problem}"))
            given[self.parameters.index(name)] = value
        if missing := [position for position in range(len(given)) if position not in given]:
            raise TypeError(self._mistake(f"got no `{self.parameters[missing[0]]}`"))
        ordered = [given[position] for position in range(len(given))]
        last = self._defaults.get(len(ordered) - 1)
        if last and len(inputs) < len(ordered) and last.name != self.parameters[len(ordered) - 1]:
            # It may only capture a value, as in `lambda x, n=n`. The number of outputs tells.
            made = self.outputs(*ordered)
            count = len(self.parameters) - (len(made) if isinstance(made, tuple | list) else 1)
            self._defaults = {position: each for position, each in self._defaults.items() if position < count}
            return ordered[:count]
        return ordered

    def _mistake(self, problem: str) -> str:
        takes = ", ".join(self.parameters)
        return f"op {self.name} {problem}. Its kernel takes ({takes}).\n{quote_caller()}".strip()

    def _refusal(self, name: str, needs: str, got: str) -> TypeError:
        return TypeError(f"`{name}` of op {self.name} {needs}, but is {got}.\n{quote_caller()}".strip())

    def _taken(self, name: str, value: Any) -> Any:
        """A tensor or a number as the op takes it, which under autocast may be in another dtype."""
        needs = "must be a dense tensor, a number, None or a tuple of those"
        if isinstance(value, _NUMBERS):
            return value
        if not isinstance(value, Tensor):
            raise self._refusal(name, needs, f"a {type(value).__name__}")
        if not _is_dense(value):
            raise self._refusal(name, needs, "sparse or nested. For a ragged batch, use labkit.ragged_vmap")
        may_cast = value.dtype in (torch.float32, *SIXTEEN_BIT) and internals.autocast_is_on()
        if not (may_cast and torch.is_autocast_enabled(kind := value.device.type)):
            return value
        return value.to(torch.get_autocast_dtype(kind) if name in self.autocast else torch.float32)

    def __repr__(self) -> str:
        return f"<labkit.op {self.name}({', '.join(self.parameters)})>"

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> Any:
        """By name, as a function is. After its cell has run again, the name is that of the new op."""
        modules = [self.__module__, getattr(self.outputs, "__module__", None), "__main__"]
        named = [
            (value is not self, f"{module}:{name}")
            for module in modules
            for name, value in getattr(sys.modules.get(module or ""), "__dict__", {}).items()
            if value is self or (isinstance(value, Op) and self._is_replaced_by(value))
        ]
        if not named:
            raise pickle.PicklingError(
                f"op {self.name} is pickled by name, as a function is. Define it at the top level of a "
                "module or notebook, or save your module's state_dict()."
            )
        return pkgutil.resolve_name, (min(named)[1],)

    def _is_replaced_by(self, other: "Op") -> bool:
        own, new = self.kernel.py_func, other.kernel.py_func
        return own is not new and (own.__module__, own.__qualname__) == (new.__module__, new.__qualname__)


def _is_dense(tensor: Tensor) -> bool:
    plain = torch.func.debug_unwrap(tensor) if internals.is_wrapped(tensor) else tensor
    return plain.layout is torch.strided and not plain.is_nested


# Dynamo looks a module's attribute up at each call, so a changed constant makes it trace again.
_versions = ModuleType("labkit_versions")
vars(_versions)["__getattr__"] = registry.version_of


@torch.compiler.allow_in_graph
def _in_graph(key: str, version: str, /, *inputs: Any, **keywords: Any) -> Any:
    """Dynamo keeps this call whole. Tracing into it could drop the backward under vmap."""
    return registry.OPS[key]._call(inputs, keywords)
