"""The command line of `labkit bench`."""

import argparse
import importlib.util
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from labkit.base.machine import usable_cores
from labkit.bench import (
    encoder_contests,
    launch_contests,
    ragged_contests,
    scaling_contests,
    table_contests,
    tables,
)
from labkit.bench.contest import Contest, Setup
from labkit.bench.results import new_run
from labkit.bench.running import ResultsDiffer, run_contest, seconds_to_first_result
from labkit.measuring import device_label, format_bytes, format_seconds, memory_bandwidth
from labkit.measuring.devices import free_memory

GROUPS: dict[str, list[Callable[[Setup], Iterator[Contest]]]] = {
    "encode": [encoder_contests.headline],
    "half": [encoder_contests.half_precision],
    "shapes": [encoder_contests.other_shapes],
    "piecewise": [table_contests.against_search],
    "ragged": [
        ragged_contests.against_pair_list,
        ragged_contests.against_reductions,
        ragged_contests.against_repeats,
    ],
    "loops": [encoder_contests.ensemble, table_contests.against_loops, ragged_contests.against_loops],
    "scaling": [scaling_contests.tenfold],
    "launch": [launch_contests.elementwise],
    "forum": [encoder_contests.forum],
    "startup": [],
}
# Free memory that a group needs at full size, where that is more than a small container has.
_NEEDED_BYTES = {"forum": 16e9, "encode": 3e9, "scaling": 2e9}
_QUICK_SHRINK = 32


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "labkit bench", description="Time each op beside what you would otherwise use."
    )
    parser.add_argument(
        "groups",
        nargs="*",
        metavar="GROUP",
        help=f"any of {', '.join(GROUPS)} (default: all; forum on a GPU only)",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="a new JSON file (default: labkit-bench-TIME.json)"
    )
    parser.add_argument("--label", help="the run's name in labkit.plot_benchmarks (default: the hardware)")
    parser.add_argument(
        "--quick", action="store_true", help=f"1/{_QUICK_SHRINK} of the work, without torch.compile or JAX"
    )
    return parser


def _run_groups(groups: list[str], setup: Setup, record: dict[str, Any]) -> None:
    for group in (progress := tqdm(groups, unit="group", leave=False, disable=None)):
        progress.set_description(group)
        if (needed := _NEEDED_BYTES.get(group, 0) / setup.shrink) > free_memory(setup.device):
            tqdm.write(f"{group} is skipped: it needs {format_bytes(needed)} of free memory. Try --quick.")
            continue
        for contests in GROUPS[group]:
            torch.manual_seed(0)
            for contest in contests(setup):
                result = run_contest(contest, setup.device, seconds_each=1 / setup.shrink)
                record["contests"].append({"group": group, **result})
                tqdm.write(tables.contest_table(result))
        if group == "startup":
            record["first_result_seconds"] = seconds = seconds_to_first_result(setup.device)
            tqdm.write(
                f"A second process has its first encode result {format_seconds(seconds)} after imports."
            )


def run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if unknown := [group for group in options.groups if group not in GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}. Choose from {', '.join(GROUPS)}.")
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU that torch can use. `labkit doctor` says why there is none.")
    path = options.output or Path(time.strftime("labkit-bench-%Y%m%d-%H%M%S.json"))
    try:
        file = path.open("x", encoding="utf-8")
    except OSError as error:
        parser.error(f"cannot create {path}: {error.strerror}. Choose another --output.")
    # JAX always takes every core, so the others get them all too.
    torch.set_num_threads(usable_cores())
    has_jax = device.type == "cpu" and importlib.util.find_spec("jax") is not None
    setup = Setup(device, _QUICK_SHRINK, False, False) if options.quick else Setup(device, jax=has_jax)
    hardware = {"device": device_label(device), "bytes_per_second": memory_bandwidth(device)}
    record = new_run(options.label or device_label(device), hardware)
    print(tables.heading(record))
    try:
        _run_groups(
            options.groups or [g for g in GROUPS if g != "forum" or device.type == "cuda"], setup, record
        )
    except (ResultsDiffer, KeyboardInterrupt) as error:
        print(str(error) or "Interrupted.", file=sys.stderr)
        return 1
    finally:
        with file:  # Whatever ends the run, the finished contests are kept.
            json.dump(record, file, indent=1)
        print(f"Saved {path}")
    return 0
