"""Every private torch name that the kit relies on. The tests in tests/base pin each one.

A name that the installed torch lacks raises when it is used, so it fails only the features that need it.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

_missing: list[str] = []


class MissingTorchName(RuntimeError):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"This feature of labkit needs {path}, which torch {torch.__version__} does not have. "
            "Run `labkit doctor` to see which versions of torch are tested."
        )


def missing_names() -> list[str]:
    """The private names that the installed torch lacks."""
    return list(_missing)


def _private(path: str) -> Any:
    """The object at a dotted path, or else a class that raises when it is called."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        _missing.append(path)

        def refuse(*args: Any, **kwargs: Any) -> None:
            raise MissingTorchName(path)

        return type("Missing", (), {"__new__": refuse})


# Nested tuples, lists and dicts.
TreeSpec = _private("torch.utils._pytree.TreeSpec")
tree_flatten = _private("torch.utils._pytree.tree_flatten")
tree_flatten_with_path = _private("torch.utils._pytree.tree_flatten_with_path")
tree_unflatten = _private("torch.utils._pytree.tree_unflatten")
tree_map = _private("torch.utils._pytree.tree_map")
broadcast_to_leaves = _private("torch.utils._pytree._broadcast_to_and_flatten")

# The wrappers that torch.func puts around tensors.
is_wrapped = _private("torch._C._functorch.is_functorch_wrapped_tensor")
is_batched = _private("torch._C._functorch.is_batchedtensor")
unwrap_once = _private("torch._C._functorch.get_unwrapped")
level_of = _private("torch._C._functorch.maybe_get_level")
batch_dim_of = _private("torch._C._functorch.maybe_get_bdim")
add_batch_dim = _private("torch._C._functorch._add_batch_dim")  # (tensor, dim, level)
remove_batch_dim = _private("torch._C._functorch._remove_batch_dim")  # (tensor, level, batch size, dim)

# The stack of running transforms.
transforms_paused = _private("torch._C._DisableFuncTorch")
enter_vmap = _private("torch._C._functorch._vmap_increment_nesting")  # (batch size, randomness) -> level
leave_vmap = _private("torch._C._functorch._vmap_decrement_nesting")
_transform_stack = _private("torch._C._functorch.get_interpreter_stack")
_innermost_transform = _private("torch._C._functorch.peek_interpreter_stack")
_TransformType = _private("torch._C._functorch.TransformType")
_exclude_key = _private("torch._C._SetExcludeDispatchKeyGuard")
_transform_depth = _private("torch._C._functorch.get_dynamic_layer_stack_depth")
_pop_transform = _private("torch._C._functorch.pop_dynamic_layer_stack")
_push_transform = _private("torch._C._functorch.push_dynamic_layer_stack")
_vmap_details = _private("torch._C._functorch.CVmapInterpreterPtr")

# The loop that vmap falls back on for an op with no rule.
_fallback_is_enabled = _private("torch._C._functorch._is_vmap_fallback_enabled")
_enable_fallback = _private("torch._C._functorch._set_vmap_fallback_enabled")
_enable_fallback_warning = _private("torch._C._functorch._set_vmap_fallback_warning_enabled")

# Autograd.
next_node_number = _private("torch.autograd._get_sequence_nr")  # A thread numbers its nodes in order.
_top_hooks = _private("torch._C._autograd._top_saved_tensors_default_hooks")
_pop_hooks = _private("torch._C._autograd._pop_saved_tensors_default_hooks")
_push_hooks = _private("torch._C._autograd._push_saved_tensors_default_hooks")

# The profiler.
profiler_is_on = _private("torch.autograd._profiler_enabled")
_ProfilerConfig = _private("torch._C._profiler.ProfilerConfig")
_ExperimentalConfig = _private("torch._C._profiler._ExperimentalConfig")
_start_profiler = _private("torch.autograd._enable_profiler_legacy")
_stop_profiler = _private("torch.autograd._disable_profiler_legacy")
_record_operations = _private("torch.autograd._enable_record_function")

# Modes and ops.
torch_functions_paused = _private("torch._C.DisableTorchFunction")
FakeTensorMode = _private("torch._subclasses.fake_tensor.FakeTensorMode")
TorchDispatchMode = _private("torch.utils._python_dispatch.TorchDispatchMode")
_OP_TYPES = _private("torch._ops.OpOverload"), _private("torch._ops.OpOverloadPacket")

# What labkit.op needs to know about a call.
current_level = _private("torch._C._functorch.maybe_current_level")
_storage_use_count = _private("torch._C._storage_Use_Count")
autocast_is_on = _private("torch._C._is_any_autocast_enabled")
below_autograd = _private("torch._C._AutoDispatchBelowAutograd")
forward_mode_enabled = _private("torch.autograd.forward_ad._set_fwd_grad_enabled")
transforms_are_on = _private("torch._C._are_functorch_transforms_active")
_dispatch_modes = _private("torch._C._len_torch_dispatch_stack")
jit_is_tracing = _private("torch._C._is_tracing")
dynamo_callback = _private("torch._C._dynamo.eval_frame.get_eval_frame_callback")
_dispatch_keys = _private("torch._C._dispatch_keys")

# The older vmap, behind jacobian(vectorize=True).
is_legacy_batched = _private("torch._C._functorch.is_legacy_batchedtensor")
add_legacy_batch_dim = _private("torch._add_batch_dim")  # (tensor, dim, level)
remove_legacy_batch_dim = _private("torch._remove_batch_dim")  # (tensor, level, batch size, dim)


@functools.cache
def _special_keys() -> int:
    """The bits of every dispatch key that a plain tensor on the CPU or a CUDA device lacks."""
    plain = torch.DispatchKeySet(torch.DispatchKey.ADInplaceOrView)
    for name in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA"):
        plain = plain.add(getattr(torch.DispatchKey, name))
    return ~plain.raw_repr()


def dispatcher_can_be_skipped(values: Sequence[Any]) -> bool:
    """Whether nothing traces or profiles, and every tensor among `values` is a plain one."""
    if _dispatch_modes() or profiler_is_on() or jit_is_tracing():
        return False
    special = _special_keys()
    for value in values:
        if isinstance(value, Tensor) and _dispatch_keys(value).raw_repr() & special:
            return False
    return True


def is_tracing() -> bool:
    return bool(_dispatch_modes() or jit_is_tracing())


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether no other tensor or array shares this one's memory."""
    storage = tensor.untyped_storage()
    # The second use is `storage` itself. Memory that NumPy can see is not resizable.
    return _storage_use_count(storage._cdata) == 2 and storage.resizable()


def call_is_plain(values: Sequence[Any]) -> bool:
    """Whether a call needs nothing from torch: no gradient, transform, autocast, compiler or dispatcher."""
    if transforms_are_on() or autocast_is_on() or forward_mode_is_on() or dynamo_callback():
        return False
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return False
    return dispatcher_can_be_skipped(values)


class Transform(NamedTuple):
    """One running torch.func transform. The outermost has level 1."""

    level: int
    kind: str  # "Vmap", "Grad", "Jvp" or "Functionalize"
    batch_size: int = 0
    randomness: str = ""


def running_transforms() -> list[Transform]:
    """The torch.func transforms around the caller, outermost first."""
    transforms = []
    for layer in _transform_stack() or ():
        if layer.key().name == "Vmap":
            details = _vmap_details(layer)
            randomness = details.randomness().name.lower()
            transforms.append(Transform(layer.level(), "Vmap", details.batchSize(), randomness))
        else:
            transforms.append(Transform(layer.level(), layer.key().name))
    return transforms


def innermost_vmap() -> int:
    """The level of the innermost transform if it is a vmap, or else 0."""
    layer = _innermost_transform()
    return layer.level() if layer is not None and layer.key() == _TransformType.Vmap else 0


def transforms_allowed() -> ExitStack:
    """A dispatch mode turns transforms off for the op that it calls. This lets the op begin its own."""
    guards = ExitStack()
    for name in ("DynamicLayerFrontMode", "DynamicLayerBackMode", "Batched", "VmapMode"):
        guards.enter_context(_exclude_key(getattr(torch.DispatchKey, f"FuncTorch{name}"), False))
    return guards


def outside_innermost(function: Callable[..., Any], *args: object) -> Any:
    """Call a function as if the innermost transform had ended."""
    layer = _pop_transform()
    try:
        return function(*args)
    finally:
        _push_transform(layer)


def forward_mode_is_on() -> bool:
    """Whether tangents may be about. If torch no longer says, they may."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def layers(tensor: Tensor) -> Iterator[Tensor]:
    """The wrappers that transforms have put around a tensor, outermost wrapper first."""
    while is_wrapped(tensor):
        yield tensor
        tensor = unwrap_once(tensor)


@contextmanager
def shared_randomness(vmaps: Sequence[Transform]) -> Iterator[None]:
    """Make running vmaps act as if they had randomness="same", so that a draw gains no batch axis."""
    replaced = {transform.level: transform for transform in vmaps}
    lowest, depth = min(replaced), _transform_depth()
    originals = [_pop_transform() for _ in range(lowest, depth + 1)][::-1]
    try:
        for level, original in enumerate(originals, lowest):
            if level in replaced:
                enter_vmap(replaced[level].batch_size, "same")
            else:
                _push_transform(original)
        yield
    finally:
        while _transform_depth() >= lowest:
            _pop_transform()
        for original in originals:
            _push_transform(original)


def version_of(tensor: Tensor) -> int | None:
    """How often the tensor's memory has been written in place. Inference tensors do not count."""
    return None if tensor.is_inference() else tensor._version


def node_number(node: Node) -> int:
    return node._sequence_nr()


@contextmanager
def saved_tensor_hooks_paused() -> Iterator[None]:
    """Let autograd save tensors in the plain way, even inside `checkpoint` or `save_on_cpu`."""
    paused = []
    try:
        while hooks := _top_hooks(True):
            paused.append(hooks)
            _pop_hooks()
        yield
    finally:
        for hooks in reversed(paused):
            _push_hooks(*hooks)


def allocations(run: Callable[[], object], on_gpu: bool) -> list[int]:
    """The bytes that `run` allocates (+) and frees (-) in this thread. Use base.allocations, which nests.

    The older of torch's two profilers keeps all its state per thread, so it works while another thread
    is being profiled, and it starts in microseconds.
    """
    shapes, memory, stack, flops, modules = False, True, False, False, False
    on_cpu = torch.autograd.ProfilerState.CPU
    _start_profiler(_ProfilerConfig(on_cpu, shapes, memory, stack, flops, modules, _ExperimentalConfig()))
    try:
        _record_operations(False)
        run()
    finally:
        threads = _stop_profiler()
        _record_operations(True)
    events = (event for thread in threads for event in thread)
    sizes = (event.cuda_memory_usage() if on_gpu else event.cpu_memory_usage() for event in events)
    return [size for size in sizes if size]


# An error whose traceback passes through one of these came from a custom vmap rule, not from torch's own.
CUSTOM_RULE_MODULES = ("torch._functorch.autograd_function",)
CUSTOM_OP_MODULES = ("torch._library",)
FALLBACK_ERROR = r"(\S+) hit the vmap fallback"


class OpCounter(TorchDispatchMode):  # type: ignore[valid-type, misc]
    """Counts the ops that reach the dispatcher below vmap, but not what each does inside."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


class CustomCodeDetector(TorchFunctionMode):
    """Notices a call to a custom op, or work inside an autograd.Function, where grad mode is off."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        module = getattr(func, "__module__", None) or "torch"  # A labkit.op has its kernel's module.
        custom_op = isinstance(func, _OP_TYPES) or module.partition(".")[0] != "torch"
        self.found |= custom_op or not torch.is_grad_enabled()
        return func(*args, **(kwargs or {}))


@contextmanager
def vmap_fallback_raises() -> Iterator[None]:
    before = _fallback_is_enabled()
    _enable_fallback(False)
    try:
        yield
    finally:
        _enable_fallback(before)


@contextmanager
def vmap_fallback_is_quiet() -> Iterator[None]:
    # For a custom op the warning goes straight to stderr, past Python's filters. It has no getter.
    with suppress(MissingTorchName):
        _enable_fallback_warning(False)
    try:
        yield
    finally:
        with suppress(MissingTorchName):
            _enable_fallback_warning(True)
