import math
import time
from contextlib import nullcontext
from types import SimpleNamespace as Namespace

import numpy as np
import pytest
import torch

from labkit import measure
from labkit.measuring import Timing, device_label, kernel_seconds, memory_bandwidth, result_and_device
from labkit.measuring import devices as devices_module
from labkit.measuring import timing as timing_module
from labkit.measuring.units import format_bytes, format_count, format_seconds
from labkit.runtime.counting import record_launch


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when a test's function says that it worked."""

    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

        def work(self, seconds):
            self.now += seconds

    monkeypatch.setattr(timing_module, "time", fake := Clock())
    return fake


def test_seconds_is_the_median_and_leaves_out_warm_up(clock):
    durations = iter([100, 50, 3, 1, 9, 2, 4, 1000])
    cost = measure(lambda: clock.work(next(durations)))
    assert (cost.seconds, cost.quartiles, cost.spread) == (3, (2, 4), 2)


def test_quick_calls_are_repeated_within_a_sample(clock):
    cost = measure(clock.work, 1e-6, min_seconds=0.02)
    assert cost.seconds == pytest.approx(1e-6)
    assert 5 <= len(cost.samples) <= 20


def test_quartiles_match_numpy():
    samples = np.random.default_rng(0).random(11)
    assert Timing(tuple(samples)).quartiles == pytest.approx(np.percentile(samples, [25, 75]))
    assert Timing((2.0,)).spread == 0


def test_one_calls_launches_bytes_and_device(device):
    def three_launches(x):
        for _ in range(3):
            record_launch()
        return x.clone()

    x = torch.ones(2**16, device=device)
    cost = measure(three_launches, x, min_seconds=0)
    assert (cost.launches, cost.peak_bytes, cost.device) == (3, x.nbytes, x.device)
    assert "262 kB, 3 launches" in repr(cost)


@pytest.mark.gpu
def test_cuda_time_includes_the_work_that_a_call_only_queues():
    x = torch.ones(2**26, device="cuda")
    # No GPU moves 100 TB a second; a clock that did not wait for the kernel would suggest it.
    assert measure(lambda: [x.add_(1) for _ in range(4)]).seconds > 8 * x.nbytes / 1e14
    assert measure(lambda: x.clone()).device == measure(lambda: x.sum().item()).device == x.device


@pytest.mark.gpu
def test_cuda_kernel_time_is_apart_from_host_time():
    x = torch.ones(8, device="cuda")
    cost = measure(lambda x: (time.sleep(0.05), x.sin()), x)
    assert 0 < cost.kernel_seconds < 0.05 <= cost.host_seconds


def test_kernel_time_counts_overlapping_work_once_and_no_gaps(monkeypatch):
    def event(start, end, device="CUDA", annotation=False):
        span, kind = Namespace(start=start, end=end), getattr(torch.autograd.DeviceType, device)
        return Namespace(time_range=span, device_type=kind, device_index=1, is_user_annotation=annotation)

    events = [event(50, 60), event(0, 10), event(5, 20), event(6, 8), event(0, 99, "CPU")]
    events.append(event(0, 60, annotation=True))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.profiler, "profile", lambda **_: nullcontext(Namespace(events=lambda: events)))
    assert kernel_seconds(list, "cuda") == pytest.approx(30e-6 / 3)
    assert result_and_device(list) == ([], torch.device("cuda", 1))
    monkeypatch.undo()
    cost = measure(list, min_seconds=0)
    assert cost.kernel_seconds is None and cost.host_seconds is None and "host" not in repr(cost)


def test_every_call_starts_without_gradients_and_the_callers_come_back():
    layer, x = torch.nn.Linear(3, 3), torch.ones(3, requires_grad=True)
    x.grad = own = torch.full((3,), 7.0)

    def backward(layer, inputs):
        assert inputs["x"].grad is None and layer.weight.grad is None
        layer(inputs["x"]).sum().backward()

    measure(backward, layer, {"x": x}, min_seconds=0)
    assert x.grad is own and own.tolist() == [7, 7, 7] and layer.weight.grad is None


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"measure\(f, x\), not"):
        measure(torch.ones(1))
    for seconds in (-1, math.nan, math.inf, "1"):
        with pytest.raises(ValueError, match="min_seconds"):
            measure(list, min_seconds=seconds)
    with pytest.raises(ValueError, match="on meta"):
        measure(len, torch.empty(1, device="meta"))


def test_bandwidth_counts_reads_and_writes_within_free_memory_and_is_cached(monkeypatch):
    timed = []
    monkeypatch.setattr(devices_module, "available_memory", lambda: 8000)
    monkeypatch.setattr(devices_module, "time_call", lambda *_, **__: timed.append(1) or Timing((4.0, 2.0)))
    devices_module._copy_bandwidth.cache_clear()
    try:
        assert [memory_bandwidth(), memory_bandwidth("cpu"), len(timed)] == [1000, 1000, 1]
    finally:
        devices_module._copy_bandwidth.cache_clear()


def test_device_label_is_short(monkeypatch):
    monkeypatch.setattr(devices_module, "cpu_name", lambda: "Intel(R) Xeon(R) CPU E5-2690 @ 2.90GHz")
    monkeypatch.setattr(devices_module, "usable_cores", lambda: 1)
    assert device_label("cpu") == "CPU: Intel Xeon E5-2690, 1 thread"


def test_units():
    assert [format_bytes(n) for n in (0, 999, 999_999, 1_500_000)] == ["0 B", "999 B", "1 MB", "1.5 MB"]
    assert [format_seconds(s) for s in (2.5e-5, 12)] == ["25 µs", "12 s"]
    assert [format_count(n) for n in (0.25, 4096)] == ["0.25", "4.1k"]
