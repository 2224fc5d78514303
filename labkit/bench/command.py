"""The command line of `labkit bench`."""

import argparse
import importlib.util
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from labkit.base.machine import usable_cores
from labkit.bench import tables
from labkit.bench.contest import Contest, Setup
from labkit.bench.groups import GROUPS
from labkit.bench.results import JsonObject, new_run, save_run
from labkit.bench.running import ResultsDiffer, flops_per_second, run_contest, seconds_to_first_result
from labkit.measuring import device_label, format_bytes, format_seconds, free_memory, memory_bandwidth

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
        "--quick", action="store_true", help=f"1/{_QUICK_SHRINK} of the work, without torch.compile or peers"
    )
    return parser


def _available(group: str, contests: Iterator[Contest]) -> Iterator[Contest]:
    """The contests, up to the first whose inputs need a package that is not installed."""
    try:
        yield from contests
    except ModuleNotFoundError as error:
        tqdm.write(f"Part of {group} is skipped: {error}.")


def _run_groups(groups: list[str], setup: Setup, record: JsonObject, path: Path) -> None:
    for group in (progress := tqdm(groups, unit="group", leave=False, disable=None)):
        progress.set_description(group)
        if (needed := GROUPS[group].needed_bytes / setup.shrink) > free_memory(setup.device):
            tqdm.write(f"{group} is skipped: it needs {format_bytes(needed)} of free memory. Try --quick.")
            continue
        for contests in GROUPS[group].contests:
            torch.manual_seed(0)
            for contest in _available(group, contests(setup)):
                result = run_contest(contest, setup.device, seconds_each=1 / setup.shrink)
                record["contests"].append({"group": group, **result})
                save_run(record, path)
                tqdm.write(tables.contest_table(result))
        if group == "race":
            tqdm.write(tables.summary([each for each in record["contests"] if each["group"] == group]))
        if group == "startup":
            record["first_result_seconds"] = seconds = seconds_to_first_result(setup.device)
            save_run(record, path)
            tqdm.write(
                f"A second process has its first encode result {format_seconds(seconds)} after imports."
            )


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    device = torch.device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if unknown := [group for group in options.groups if group not in GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}. Choose from {', '.join(GROUPS)}.")
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU that torch can use. `labkit doctor` says why there is none.")
    path = options.output or Path(time.strftime("labkit-bench-%Y%m%d-%H%M%S.json"))
    # JAX always takes every core, so the others get them all too.
    torch.set_num_threads(usable_cores())
    setup = Setup(device, _QUICK_SHRINK, compile=False) if options.quick else Setup(device)
    if setup.compile and device.type == "cpu" and importlib.util.find_spec("jax"):
        setup = replace(setup, jax=importlib.import_module("labkit.bench.jax_peers"))
    hardware = {"device": device_label(device), "bytes_per_second": memory_bandwidth(device)}
    hardware["flops_per_second"] = flops_per_second(device)
    record = new_run(options.label or device_label(device), hardware)
    try:
        path.touch(exist_ok=False)
        save_run(record, path)
    except OSError as error:
        parser.error(f"cannot create {path}: {error.strerror}. Choose another --output.")
    print(tables.heading(record))
    usual = [name for name, group in GROUPS.items() if device.type == "cuda" or not group.gpu_only]
    try:
        _run_groups(list(dict.fromkeys(options.groups)) or usual, setup, record, path)
    except (ResultsDiffer, KeyboardInterrupt) as error:
        print(str(error) or "Interrupted.", file=sys.stderr)
        return 1
    finally:
        print(f"Saved {path}")
    return 0
