"""`op`, and the object that it makes of a kernel."""

import dataclasses
import functools
import inspect
import pickle
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from labkit.base import torch_internals as internals
from labkit.base.explaining import quote_caller
from labkit.base.numba_internals.functions import jit_option, python_function
from labkit.wiring import generated, library, second_order, summing
from labkit.wiring.array_uses import Line, Uses, array_uses
from labkit.wiring.batch import Extent, covering
from labkit.wiring.copying import with_todays_globals
from labkit.wiring.execution import SIXTEEN_BIT, Call, execute
from labkit.wiring.function import KernelFunction
from labkit.wiring.rules import Derivative, Rules, definition_of

F = TypeVar("F", bound=Callable[..., Any])

_NUMBERS = (int, float, complex, np.number, np.bool_, torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, bool, int, float, np.float32, np.float64}


def op(
    *, outputs: Callable[..., Any], grid: Callable[..., Any] | None = None, autocast: Sequence[str] = ()
) -> Callable[[Any], "Op"]:
    """Make a torch op of a `@cuda.jit` kernel that is written for one sample.

    The op takes tensors and numbers by position, and the kernel takes those and then the outputs.
    It batches under `torch.vmap` in one launch, and works with autograd, autocast and `torch.compile`.

    Args:
        outputs: takes the inputs, and makes one sample's outputs: a tensor, or a tuple or list of them.
            What they hold is the kernel's starting value.
        grid: takes the inputs, and gives `(blocks, threads)` or `(blocks, threads, shared_bytes)`.
            By default there is a thread for each element of the first output, along x.
        autocast: the names of the inputs that take an autocast region's dtype.
            Other 16-bit inputs become float32 there.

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
    return lambda kernel: Op(kernel, outputs=outputs, grid=grid, autocast=autocast)


class Op:
    """A kernel wired into torch. `labkit.op` makes one, and `.kernel` is the kernel as it was written.

    `name` replaces the kernel's in graphs and profiles. With `widen`, the kernel gets float16 as float32.
    """

    def __init__(
        self,
        kernel: Any,
        *,
        outputs: Callable[..., Any],
        grid: Callable[..., Any] | None = None,
        autocast: Sequence[str] = (),
        name: str | None = None,
        widen: bool = False,
    ) -> None:
        function = python_function(kernel)
        if function is None or "cuda" not in type(kernel).__module__ or jit_option(kernel, "device"):
            raise TypeError(f"op needs a kernel, but got {kernel!r}. Put @cuda.jit below @labkit.op(...).")
        self.kernel, self.outputs, self.grid, self.widen = kernel, outputs, grid, widen
        self.name = self.__name__ = self.__qualname__ = name or function.__name__
        self.__module__, self.__doc__ = function.__module__, function.__doc__
        spec = inspect.getfullargspec(function)
        self.parameters, self._takes_any_number = tuple(spec.args), spec.varargs is not None
        self.autocast = (autocast,) if isinstance(autocast, str) else tuple(autocast)
        if not callable(outputs) or not (grid is None or callable(grid)):
            raise TypeError(
                f"`outputs` and `grid` of op {self.name} must be functions of its inputs, but are "
                f"{outputs!r} and {grid!r}. For example, outputs=torch.empty_like, grid=lambda x: (4, 128)."
            )
        if unknown := [given for given in self.autocast if given not in self.parameters]:
            raise ValueError(
                f"autocast names {unknown[0]!r}, but {self.name} takes ({', '.join(self.parameters)})."
            )
        self.rules = Rules()
        self.backward_may_sum, self.has_run = True, False
        self._structure: Any = None  # The type of tuple or list that `outputs` returns.
        self._function: Any = type(self.name, (KernelFunction,), {})
        self.key = library.register(self)

    def register_backward(self, function: F) -> F:
        """Use `function(inputs, outputs, grads)` as the backward, in place of the generated one.

        It is torch code for one sample, may call ops, and returns a gradient or None for each input.
        If it has a parameter called `needs`, that gets a bool for each input: whether its gradient is wanted.
        """
        self.backward_may_sum = True
        return self._register(function, backward=Derivative("backward", self.name, function))

    def register_jvp(self, function: F) -> F:
        """Use `function(inputs, outputs, tangents)` for forward mode. It returns the outputs' tangents."""
        return self._register(function, jvp=Derivative("jvp", self.name, function))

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

    def backward_kernel(self, *inputs: Any, wrt: Sequence[str] | None = None) -> Any:
        """The generated backward for inputs like these, as a kernel. `.source` is its text.

        It takes the inputs, each output's gradient, and zeros for the gradient of each input named in `wrt`:
        by default, every floating-point tensor. Launch or trace it on the op's own grid.
        """
        return generated.kernel(self, generated.backward_op, inputs, wrt)

    def jvp_kernel(self, *inputs: Any, wrt: Sequence[str] | None = None) -> Any:
        """As `backward_kernel`, for forward mode.

        It takes the inputs, their tangents, the outputs, and zeros for the outputs' tangents.
        """
        return generated.kernel(self, generated.jvp_op, inputs, wrt)

    def _register(self, function: F, **rule: Any) -> F:
        self.rules = dataclasses.replace(self.rules, **rule)
        return function

    def __call__(self, *inputs: Any, validate: bool = True) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _in_graph(self.key, validate, *inputs)
        if has_torch_function(inputs):
            return handle_torch_function(self, inputs, *inputs, **{} if validate else {"validate": False})
        if _PLAIN_TYPES.issuperset(map(type, inputs)) and internals.call_is_plain(inputs):
            return self._packed(execute(Call(self, validate), inputs))  # What `_call` would come to, sooner.
        return self._call(inputs, validate)

    @torch.compiler.disable  # After a graph break, Dynamo would otherwise trace into NumPy and numba.
    def _call(self, inputs: Sequence[Any], validate: bool) -> Any:
        for position, value in enumerate(inputs):
            if not (_is_dense(value) if isinstance(value, Tensor) else isinstance(value, _NUMBERS)):
                what = "sparse or nested" if isinstance(value, Tensor) else f"a {type(value).__name__}"
                raise TypeError(
                    f"`{self.names(len(inputs))[position]}` of op {self.name} must be a dense tensor or a "
                    f"number, but is {what}.\n{quote_caller()}".strip()
                )
        if internals.autocast_is_on():
            inputs = [self._cast(*pair) for pair in zip(self.names(len(inputs)), inputs, strict=True)]
        call = Call(self, validate)
        attempt = summing.attempt.get()
        outputs = attempt.call(call, inputs) if attempt else self.apply(call, inputs)
        if (calls := second_order.calls.get()) is not None and all(isinstance(t, Tensor) for t in outputs):
            calls.append((self, inputs, outputs))
        return self._packed(outputs)

    def _packed(self, outputs: tuple[Any, ...]) -> Any:
        if self._structure is None:
            return outputs[0]
        return getattr(self._structure, "_make", self._structure)(outputs)

    def _cast(self, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dtype not in (torch.float32, *SIXTEEN_BIT):
            return value
        if not torch.is_autocast_enabled(value.device.type):
            return value
        return value.to(
            torch.get_autocast_dtype(value.device.type) if name in self.autocast else torch.float32
        )

    def apply(self, call: Call, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        """The outputs, by the shortest way that every transform and tracer still sees."""
        return execute(call, inputs) if internals.call_is_plain(inputs) else self._function.run(call, inputs)

    def names(self, count: int) -> tuple[str, ...]:
        """What to call the kernel's first `count` arguments."""
        return (*self.parameters, *(f"argument {k}" for k in range(len(self.parameters), count)))[:count]

    def starting_outputs(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        """What `outputs` makes of one sample's inputs, as a tuple."""
        try:
            made = self.outputs(*inputs)
        except TypeError:
            self._require_takes(self.outputs, "outputs", inputs)
            raise
        starts = tuple(made) if isinstance(made, (tuple, list)) else (made,)
        if not isinstance(made, Tensor) and not (starts and all(isinstance(t, Tensor) for t in starts)):
            raise TypeError(
                f"`outputs` of op {self.name} must return a tensor, or a tuple or list of them, but returned "
                f"{made!r}. For example, torch.empty_like(x).{definition_of(self.outputs)}"
            )
        if len(inputs) + len(starts) != len(self.parameters) and not self._takes_any_number:
            raise TypeError(
                f"kernel {self.name} takes {len(self.parameters)} arguments ({', '.join(self.parameters)}), "
                f"but its op got {len(inputs)} inputs and `outputs` made {len(starts)} more."
                + definition_of(self.kernel.py_func)
            )
        self._structure = None if isinstance(made, Tensor) else type(made)
        return starts

    def launch_shape(self, inputs: Sequence[Any], first_output: Tensor) -> tuple[Extent, Extent, int]:
        """One sample's blocks, threads and bytes of dynamic shared memory."""
        if self.grid is None:
            return *covering(first_output.numel()), 0
        try:
            shape = self.grid(*inputs)
        except TypeError:
            self._require_takes(self.grid, "grid", inputs)
            raise
        if not isinstance(shape, tuple | list) or len(shape) not in (2, 3):
            raise TypeError(
                f"`grid` of op {self.name} must return (blocks, threads) or (blocks, threads, shared_bytes), "
                f"but returned {shape!r}.{definition_of(self.grid)}"
            )
        return shape[0], shape[1], shape[2] if len(shape) == 3 else 0

    def _require_takes(self, function: Callable[..., Any], role: str, inputs: Sequence[Any]) -> None:
        if not inspect.isfunction(function):
            return
        try:
            inspect.signature(function).bind(*inputs)
        except TypeError:
            raise TypeError(
                f"op {self.name} got {len(inputs)} inputs, but its `{role}` takes "
                f"{inspect.signature(function)}. Pass the kernel's inputs, and not its outputs."
                + (f"\n{line}" if (line := quote_caller()) else definition_of(function))
            ) from None

    @functools.cached_property
    def frozen(self) -> Any:
        """The kernel as it stood at the op's first launch, from which every form of it is made."""
        return with_todays_globals(self.kernel)

    def thaw(self) -> None:
        """Read the kernel afresh next time: it does not compile, and a later cell may yet mend that."""
        for name in ("frozen", "uses", "first_write"):
            vars(self).pop(name, None)

    @functools.cached_property
    def uses(self) -> dict[str, Uses]:
        return array_uses(self.frozen.py_func)

    @functools.cached_property
    def first_write(self) -> tuple[int, Line] | None:
        """The position of the first argument that the kernel writes to, and the line that does it."""
        lines = (self.uses[name].write for name in self.parameters)
        return next(((k, line) for k, line in enumerate(lines) if line), None)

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
    return tensor.layout is torch.strided and not tensor.is_nested


@torch.compiler.allow_in_graph
def _in_graph(key: str, validate: bool, *inputs: Any) -> Any:
    """Dynamo keeps this call whole. Tracing into it could drop the backward under vmap."""
    return library.OPS[key]._call(inputs, validate)
