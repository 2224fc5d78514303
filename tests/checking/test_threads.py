"""`check` traces the kernels that a function launches, and finds what right values hide."""

import pytest
import torch
from numba import cuda, float32

from labkit import check, op
from labkit.inspecting import tracing


def summing(kernel):
    return op(outputs=lambda x: x.new_zeros(1), grid=lambda x: (-(-len(x) // 8), 8))(cuda.jit(kernel))


@summing
def racy_sum(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[0] += x[i]


@summing
def atomic_sum(x, out):
    i = cuda.grid(1)
    if i < x.size:
        cuda.atomic.add(out, 0, x[i])


@summing
def reads_unset(x, out):
    staged, t = cuda.shared.array(8, float32), cuda.threadIdx.x
    if t < x.size:
        staged[t] = x[t]
    cuda.syncthreads()
    if t == 0:
        out[0] = max(staged[0], staged[7])


@summing
def waits_apart(x, out):
    if cuda.threadIdx.x < 4:
        cuda.syncthreads()
        cuda.atomic.add(out, 0, x[0])
    else:
        cuda.atomic.sub(out, 0, x[0])
        cuda.syncthreads()


@summing
def any_positive(x, out):
    flag, i = cuda.shared.array(1, float32), cuda.grid(1)
    if cuda.threadIdx.x == 0:
        flag[0] = 0
    cuda.syncthreads()
    if i < x.size and x[i] > 0:
        flag[0] = 1
    cuda.syncthreads()
    if flag[0]:
        out[0] = 1


@summing
def last_one_wins(x, out):
    i = cuda.grid(1)
    if i < x.size:
        out[0] = x[i]


def threads(fn, x):
    return check(fn, x, only="threads")["threads"]


def test_a_race_fails_once_with_its_line_although_the_values_are_right():
    x = torch.tensor([0.0, 0, 0, 0, 3])  # Here the last thread wins, and it has the whole sum.
    assert racy_sum(x) == x.sum()
    report = check(racy_sum, x, reference=lambda x: x.sum(0, keepdim=True))
    assert [(each.name, each.cause) for each in report.failures] == [("threads", "data-race")]
    assert "out[0] += x[i]" in str(report) and "out[0] += x[i]" in report._repr_html_()
    assert report["reference"].message == 'Needs "threads".'
    assert report.stepper() is not None
    assert check(racy_sum, x, only="mutation")


def test_an_op_inside_a_function_is_traced():
    assert threads(lambda x: 2 * racy_sum(x.sin()), torch.arange(5.0)).cause == "data-race"


def test_an_unset_read_fails_although_max_drops_its_nan():
    finding = threads(reads_unset, torch.arange(5.0))
    assert finding.cause == "unset-read" and "staged[7]" in finding.message


def test_a_bad_barrier_fails_with_its_line():
    (finding,) = check(waits_apart, torch.ones(3), only="threads").failures
    assert finding.cause == "bad-barrier" and "cuda.syncthreads()" in finding.message


def test_atomics_and_a_flag_raise_no_alarm():
    x = torch.linspace(-1, 1, 21)
    assert threads(atomic_sum, x).status == threads(any_positive, x).status == "pass"


def test_equal_inputs_do_not_excuse_a_race():
    finding = threads(last_one_wins, torch.ones(5))
    assert finding.cause == "data-race" and "other values" in finding.message
    assert threads(racy_sum, torch.zeros(5)).cause == "data-race"


def test_a_launch_past_the_tracers_limits_is_judged_by_its_start(monkeypatch):
    monkeypatch.setattr(tracing, "MAX_ACCESSES", 100)
    monkeypatch.setattr(tracing, "MAX_THREADS", 100)
    assert threads(racy_sum, torch.rand(1000)).cause == "data-race"
    finding = threads(atomic_sum, torch.rand(1000))
    assert (finding.status, finding.cause) == ("skipped", "inconclusive") and "smaller" in finding.message


def test_a_lock_is_not_called_a_race():
    @op(outputs=lambda x: (x.new_zeros(1), x.new_zeros(1, dtype=torch.int32)), grid=lambda x: (len(x), 1))
    @cuda.jit
    def locked_sum(x, out, lock):
        while cuda.atomic.cas(lock, 0, 0, 1):
            pass
        out[0] += x[cuda.grid(1)]
        cuda.threadfence()
        cuda.atomic.exch(lock, 0, 0)

    assert threads(locked_sum, torch.arange(3.0)).cause == "inconclusive"


@pytest.mark.parametrize(
    ("source", "factor", "cause"), [(racy_sum, 1, "data-race"), (atomic_sum, 2, "tuned-kernel")]
)
def test_a_tuned_kernel_does_not_hide_the_source(source, factor, cause):
    tuned = op(outputs=lambda x: x.new_zeros(1), grid=lambda x: (1, 8))(source.kernel)
    tuned.register_cpu(lambda batch, x, out: out.copy_(factor * x.sum(-1, keepdim=True)))
    report = check(tuned, torch.arange(5.0), only=["threads", "tuned kernel"])
    assert [finding.cause for finding in report.failures] == [cause]


def test_a_backward_kernel_is_traced_although_forward_launches_none():
    class Broadcast(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.repeat(5))
        backward = staticmethod(lambda ctx, grad: racy_sum(grad))

    assert check(Broadcast, torch.ones(1), only="gradients")["backward threads"].cause == "data-race"


def test_a_function_with_no_kernels_has_no_such_rows():
    names = {finding.name for finding in check(torch.sin, torch.ones(2), only=["values", "gradients"])}
    assert not names & {"threads", "backward threads", "tuned kernel"}
