"""What the kit assumes about torch's private names. A torch upgrade that breaks one fails here first."""

import runpy

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap

from labkit.base import torch_internals as internals
from labkit.base.torch_internals import Transform


def test_running_transforms_and_their_wrappers():
    def inspect(x):
        assert internals.running_transforms() == [Transform(1, "Vmap", 3, "same"), Transform(2, "Grad")]
        layers = list(internals.layers(x))
        assert [(internals.level_of(t), internals.is_batched(t)) for t in layers] == [(2, False), (1, True)]
        assert internals.batch_dim_of(layers[1]) == 1
        assert internals.unwrap_once(layers[1]) is table
        with internals.transforms_paused():
            assert table.numpy().shape == (2, 3)
        return x.sum()

    table = torch.ones(2, 3)
    vmap(grad(inspect), 1, randomness="same")(table)
    assert internals.running_transforms() == []
    assert internals.level_of(table) == -1


def test_a_vmap_by_hand():
    level = internals.enter_vmap(2, "error")
    try:
        rows = internals.add_batch_dim(torch.tensor([[1, 2], [3, 4]]), 0, level)
        assert internals.remove_batch_dim(rows.sum(), level, 2, 0).tolist() == [3, 7]
        assert internals.remove_batch_dim(torch.tensor(5), level, 2, 0).tolist() == [5, 5]
    finally:
        internals.leave_vmap()


def test_shared_randomness_is_undone():
    def draw(x):
        with internals.shared_randomness(internals.running_transforms()[:1]):
            shared = torch.rand(())
        return x, (shared, torch.rand(()))

    _, (shared, own) = vmap(grad(draw, has_aux=True), randomness="different")(torch.ones(3))
    assert (len(shared.unique()), len(own.unique())) == (1, 3)


def test_forward_mode_is_noticed():
    def inspect(x):
        assert internals.forward_mode_is_on()
        assert internals.running_transforms() == [Transform(1, "Jvp")]
        return x

    jvp(inspect, (torch.ones(1),), (torch.ones(1),))
    with forward_ad.dual_level():
        assert internals.forward_mode_is_on()
    assert not internals.forward_mode_is_on()


def test_nodes_are_numbered_in_order():
    before = internals.next_node_number()
    node = torch.ones(1, requires_grad=True).sin().grad_fn
    assert before <= internals.node_number(node) < internals.next_node_number()


def test_allocations_are_exact():
    assert internals.allocations(lambda: torch.empty(100).shape, on_gpu=False) == [400, -400]
    assert not internals.profiler_is_on()
    with torch.autograd.profiler.profile():
        assert internals.profiler_is_on()


def test_pytrees():
    leaves, structure = internals.tree_flatten(({"a": 1, "b": 2}, 3))
    assert internals.tree_unflatten(leaves, structure) == ({"a": 1, "b": 2}, 3)
    assert internals.broadcast_to_leaves((0, None), structure) == [0, 0, None]
    assert internals.broadcast_to_leaves((0,), structure) is None


def test_saved_tensor_hooks_pause_and_come_back_in_order():
    packed, x = [], torch.ones(1, requires_grad=True)

    def hooks(name):
        return torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(name), lambda t: t)

    with hooks("outer"):
        with hooks("inner"):
            with internals.saved_tensor_hooks_paused():
                x.sin()
            x.sin()
        x.sin()
    assert packed == ["inner", "outer"]


def test_fake_tensors_have_a_shape_and_no_data():
    with internals.FakeTensorMode():
        assert torch.empty(10**12).shape == (10**12,)


def test_a_missing_name_fails_only_its_own_use(monkeypatch):
    assert internals.missing_names() == []
    monkeypatch.delattr(torch._C._functorch, "is_batchedtensor")
    monkeypatch.delattr(torch.utils._python_dispatch, "TorchDispatchMode")
    monkeypatch.delattr(torch._C._functorch, "_set_vmap_fallback_warning_enabled")
    names = runpy.run_path(internals.__file__)
    assert len(names["missing_names"]()) == 3
    with names["vmap_fallback_is_quiet"]():
        assert not names["is_wrapped"](torch.ones(1))
    with pytest.raises(RuntimeError, match=r"needs torch._C._functorch.is_batchedtensor, .* torch 2.*doctor"):
        names["is_batched"](torch.ones(1))
    with pytest.raises(RuntimeError, match="TorchDispatchMode"):
        names["OpCounter"]()


def test_only_plain_tensors_skip_the_dispatcher():
    plain = torch.ones(2, dtype=torch.complex64)
    with torch.inference_mode():
        inferred = torch.ones(2)
    assert internals.dispatcher_can_be_skipped([plain, torch.nn.Parameter(plain), inferred, 2.0])
    for special in (
        plain.conj(),
        plain.to("meta"),
        plain.to_sparse(),
        internals.add_legacy_batch_dim(plain, 0, 1),
    ):
        assert not internals.dispatcher_can_be_skipped([special])
    with internals.FakeTensorMode():
        assert not internals.dispatcher_can_be_skipped([])


def test_the_older_vmap():
    rows = internals.add_legacy_batch_dim(torch.ones(2, 3), 1, 1)
    assert internals.is_legacy_batched(rows) and rows.shape == (2,)
    assert internals.remove_legacy_batch_dim(rows, 1, 1, 0).shape == (3, 2)
    assert internals.remove_legacy_batch_dim(torch.ones(2), 1, 1, 0).shape == (1, 2)


def test_what_an_op_asks_about_a_call():
    x = torch.ones(3)
    assert internals.is_sole_owner(x.clone()) and not internals.is_sole_owner(x[1:])
    assert internals.call_is_plain([x]) and not internals.call_is_plain([x.clone().requires_grad_()])
    assert not internals.autocast_is_on() and not internals.transforms_are_on()
    with torch.autocast("cpu"):
        assert internals.autocast_is_on()
    assert vmap(lambda t: t * internals.current_level() * internals.transforms_are_on())(x).tolist() == [
        1,
        1,
        1,
    ]


def test_stepping_outside_the_innermost_vmap():
    def inner(row):
        assert internals.innermost_vmap() == 2 and internals.outside_innermost(internals.innermost_vmap) == 1
        return torch.func.grad(lambda t: t * (internals.innermost_vmap() + 1))(row)

    assert (vmap(vmap(inner))(torch.ones(2, 2)) == 1).all() and internals.innermost_vmap() == 0


def test_versions_and_pausing_torch_functions():
    x = torch.ones(3)
    x[1:].add_(1)
    assert internals.version_of(x) == 1
    with torch.inference_mode():
        assert internals.version_of(torch.ones(1)) is None
    with torch.device("meta"), internals.torch_functions_paused():
        assert torch.ones(1).is_cpu
