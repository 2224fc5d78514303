"""Running one contest: compare results, then time in turns, then measure memory."""

import functools
import subprocess
import sys
import time
from typing import Any

import torch

from labkit.base.comparing import compare
from labkit.base.explaining import explain
from labkit.bench.contest import LABKIT, Contest
from labkit.bench.results import JsonObject
from labkit.measuring import Stopwatch, host_seconds, kernel_seconds, memory_bandwidth, peak_bytes

ROUNDS = 5
_LONGEST_REWARMED_SECONDS = 3

_FIRST_RESULT = """
import time, torch
from labkit.workloads.encoders import encoder_parameters
from labkit.ops import encode
args = [t.to({device!r}) for t in (torch.rand(4096, 3), *encoder_parameters(4, 2, 8))]
start = time.perf_counter()
encode(*args).sum().item()
print(time.perf_counter() - start)
"""


class ResultsDiffer(Exception):
    """A baseline computed something else, so no ratio against it would mean anything."""


@functools.cache
def flops_per_second(device: torch.device) -> float:
    """The fastest of a few large float32 matrix products, which is near the hardware's limit."""
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.ones(size, size, device=device)
    watch = Stopwatch(lambda: matrix @ matrix, device)
    for _ in range(8):
        watch.sample()
    return 2 * size**3 / min(watch.timing.samples)


def _without_outliers(result: Any, expected: Any, share: float) -> torch.Tensor:
    errors = (result - expected).abs().float()
    return expected.where(errors > errors.quantile(1 - share), result)


def agreeing(contest: Contest) -> tuple[list[str], dict[str, str]]:
    """The entries that run, and the error of each baseline that does not (torch.compile needs a compiler)."""
    expected, names, failures = contest.entries[LABKIT].call(), [LABKIT], {}
    for name, entry in list(contest.entries.items())[1:]:
        try:
            result = entry.to_common(entry.call())
        except Exception as error:
            failures[name] = explain(error)
            continue
        if contest.outliers:
            result = _without_outliers(result, expected, contest.outliers)
        if problem := compare(result, expected, contest.tolerance).problem:
            raise ResultsDiffer(f"{contest.name}: {name} differs from labkit: {problem}.")
        names.append(name)
    return names, failures


def run_contest(contest: Contest, device: torch.device, seconds_each: float) -> JsonObject:
    names, failures = agreeing(contest)
    watches = {name: Stopwatch(contest.entries[name].call, device) for name in names}
    # A turn is a burst of samples, not one. Each library's idle threads spin for a moment after its turn,
    # and with single samples that moment would fall on every sample of the next.
    for turn in range(1, ROUNDS + 1):
        for name, watch in watches.items():
            # Other turns empty the caches, and a virtual machine takes back memory that lay idle meanwhile.
            if turn == 1 or watch.timing.seconds < _LONGEST_REWARMED_SECONDS:
                contest.entries[name].call()
            start = time.perf_counter()
            while not watch.has_enough(0, turn) or time.perf_counter() - start < seconds_each / ROUNDS:
                watch.sample()
    variants = []
    for name, watch in watches.items():
        entry, timing = contest.entries[name], watch.timing
        traffic, flops = contest.least_bytes, contest.least_flops
        variants.append(
            {
                "name": name,
                "seconds": timing.seconds,
                "quartiles": list(timing.quartiles),
                "kernel_seconds": kernel_seconds(entry.call, device),
                "host_seconds": host_seconds(entry.call, device),
                "peak_bytes": peak_bytes(entry.call, device=device) if entry.memory_is_visible else None,
                "bandwidth_share": traffic and traffic / timing.seconds / memory_bandwidth(device),
                "arithmetic_share": flops and flops / timing.seconds / flops_per_second(device),
            }
        )
    return {
        "name": contest.name,
        "items": contest.items,
        "unit": contest.unit,
        "variants": variants,
        "failures": failures,
    }


def seconds_to_first_result(device: torch.device) -> float:
    """From the end of imports to the first `encode` result, in a second process that finds the disk cache."""
    command = [sys.executable, "-c", _FIRST_RESULT.format(device=str(device))]
    outputs = [subprocess.run(command, capture_output=True, text=True, check=True).stdout for _ in range(2)]
    return float(outputs[-1])
