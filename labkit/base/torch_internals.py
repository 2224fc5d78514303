"""Every private torch name that the kit relies on. The tests in tests/base pin each one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
broadcast_to_leaves = _pytree._broadcast_to_and_flatten

is_wrapped = _functorch.is_functorch_wrapped_tensor
is_batched = _functorch.is_batchedtensor
unwrap_once = _functorch.get_unwrapped
level_of = _functorch.maybe_get_level
batch_dim_of = _functorch.maybe_get_bdim
add_batch_dim = _functorch._add_batch_dim  # (tensor, dim, level)
remove_batch_dim = _functorch._remove_batch_dim  # (tensor, level, batch size, dim)
transforms_paused = torch._C._DisableFuncTorch

# A vmap by hand, for switch: torch.vmap's own checks cost more than a cheap branch.
enter_vmap = _functorch._vmap_increment_nesting  # (batch size, randomness) -> level
leave_vmap = _functorch._vmap_decrement_nesting


class Transform(NamedTuple):
    """One running torch.func transform. The outermost has level 1."""

    level: int
    kind: str  # "Vmap", "Grad", "Jvp" or "Functionalize"
    batch_size: int = 0
    randomness: str = ""


def running_transforms() -> list[Transform]:
    """The torch.func transforms around the caller, outermost first."""
    transforms = []
    for layer in _functorch.get_interpreter_stack() or ():
        if layer.key() == _functorch.TransformType.Vmap:
            details = _functorch.CVmapInterpreterPtr(layer)
            randomness = details.randomness().name.lower()
            transforms.append(Transform(layer.level(), "Vmap", details.batchSize(), randomness))
        else:
            transforms.append(Transform(layer.level(), layer.key().name))
    return transforms


def forward_mode_is_on() -> bool:
    return forward_ad._current_level >= 0


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The wrappers that transforms have put around a tensor, outermost wrapper first."""
    while is_wrapped(tensor):
        yield tensor
        tensor = unwrap_once(tensor)


@contextmanager
def shared_randomness(vmaps: Sequence[Transform]) -> Iterator[None]:
    """Make running vmaps act as if they had randomness="same", so that a draw gains no batch axis."""
    replaced = {transform.level: transform for transform in vmaps}
    lowest, depth = min(replaced), _functorch.get_dynamic_layer_stack_depth()
    originals = [_functorch.pop_dynamic_layer_stack() for _ in range(lowest, depth + 1)][::-1]
    try:
        for level, original in enumerate(originals, lowest):
            if level in replaced:
                enter_vmap(replaced[level].batch_size, "same")
            else:
                _functorch.push_dynamic_layer_stack(original)
        yield
    finally:
        while _functorch.get_dynamic_layer_stack_depth() >= lowest:
            _functorch.pop_dynamic_layer_stack()
        for original in originals:
            _functorch.push_dynamic_layer_stack(original)


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread creates, in order."""
    return torch.autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def profiler_is_on() -> bool:
    return torch.autograd._profiler_enabled()


def allocations(run: Callable[[], object], on_gpu: bool) -> list[int]:
    """The bytes that `run` allocates (+) and frees (-) in this thread, in order.

    The older of torch's two profilers keeps all its state per thread, so it works while another thread
    is being profiled, and it starts in microseconds.
    """
    autograd: Any = torch.autograd
    shapes, memory, stack, flops, modules = False, True, False, False, False
    autograd._enable_profiler_legacy(
        ProfilerConfig(ProfilerState.CPU, shapes, memory, stack, flops, modules, _ExperimentalConfig())
    )
    autograd._enable_record_function(False)  # allocations only, no event per operation
    try:
        run()
    finally:
        autograd._enable_record_function(True)
        threads = autograd._disable_profiler_legacy()
    events = (event for thread in threads for event in thread)
    sizes = (event.cuda_memory_usage() if on_gpu else event.cpu_memory_usage() for event in events)
    return [size for size in sizes if size]


# An error whose traceback passes through one of these came from a custom vmap rule, not from torch's own.
CUSTOM_RULE_MODULES = ("torch._functorch.autograd_function",)
CUSTOM_OP_MODULES = ("torch._library",)
FALLBACK_ERROR = r"(\S+) hit the vmap fallback"


class OpCounter(TorchDispatchMode):
    """Counts the ops that reach the dispatcher below vmap, but not what each does inside."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


class CustomCodeDetector(TorchFunctionMode):
    """Notices a call to a custom op, or work inside an autograd.Function, where grad mode is off."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        custom_op = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
        self.found |= custom_op or not torch.is_grad_enabled()
        return func(*args, **(kwargs or {}))


@contextmanager
def vmap_fallback_raises() -> Iterator[None]:
    before = _functorch._is_vmap_fallback_enabled()
    _functorch._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_enabled(before)


@contextmanager
def vmap_fallback_is_quiet() -> Iterator[None]:
    # For a custom op the warning goes straight to stderr, past Python's filters. It has no getter.
    _functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        _functorch._set_vmap_fallback_warning_enabled(True)
