"""Run everything that needs a GPU: doctor, compute-sanitizer, the GPU tests, the lessons and the benchmark.

It needs torch, numba-cuda, matplotlib, psutil, tqdm, scipy, hypothesis, pytest and bytecode, but no network
and no Jupyter. Parts that need ase or nibabel are skipped without them. For a machine that lacks bytecode,
ase or nibabel, run --fetch where there is a network, and take the folder .wheels along.

Parts run side by side, and then the benchmark alone. One JSON file, in $OUT or here, holds each part's
outcome and output, and opens in labkit.plot_benchmarks. The exit status is 1 if a part failed, and 3 if time
ran out first. The last line is then the command that goes on.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

from labkit.base.machine import available_memory, usable_cores
from tests.on_a_gpu.parts import FAILED, PASSED, ROOT, UNFINISHED, all_parts, outcome_of

WHEELS = ROOT / ".wheels"
PURE_PYTHON = ("bytecode", "nibabel", "ase")
BYTES_PER_PART = 3e9
# The end of each part's output. All of them together stay under plot_benchmarks' limit on a file.
KEPT_CHARACTERS, SHOWN_LINES = 30_000, 15
_ASK = """
import torch
from labkit.bench.groups import GROUPS
print(torch.cuda.is_available(), *GROUPS)
"""


class Run:
    """Prints each outcome as it comes, and keeps the results file whole after each."""

    def __init__(self, path, minutes):
        self.path, self.results = path, {"parts": {}}
        self._ends = time.monotonic() + 60 * minutes

    def side_by_side(self, parts, environment, workers):
        threads = {"OMP_NUM_THREADS": str(max(1, usable_cores() // workers))}
        with ThreadPoolExecutor(workers) as pool:
            try:
                started = [pool.submit(self._timed, part, environment | threads) for part in parts]
                for future in as_completed(started):
                    self._record(*future.result())
            except KeyboardInterrupt:
                self._ends = 0
                raise

    def benchmark(self, part, environment, options):
        with tempfile.TemporaryDirectory() as folder:
            saved = Path(folder, "run.json")
            part = replace(part, command=[*part.command, "--output", str(saved), *options])
            name, entry = self._timed(part, environment)
            if saved.exists():
                run = json.loads(saved.read_bytes())
                self.results |= run | {"contests": self.results.get("contests", []) + run["contests"]}
        self._record(name, entry)

    def with_outcome(self, outcome):
        return [name for name, entry in self.results["parts"].items() if entry["outcome"] == outcome]

    def _timed(self, part, environment):
        began = time.monotonic()
        outcome, reason, output = outcome_of(part, environment, lambda: self._ends - time.monotonic())
        entry = {"outcome": outcome, "reason": reason, "seconds": round(time.monotonic() - began)}
        return part.name, entry | {"output": output[-KEPT_CHARACTERS:]}

    def _record(self, name, entry):
        self.results["parts"][name] = entry
        self.path.with_suffix(".draft").write_text(json.dumps(self.results, indent=1), encoding="utf-8")
        self.path.with_suffix(".draft").replace(self.path)
        lines = entry["output"].splitlines()[-SHOWN_LINES:] if entry["outcome"] != PASSED else []
        verdict = ": ".join(filter(None, [entry["outcome"], entry["reason"]]))
        print(f"{name:34}{entry['seconds']:4} s  {verdict}", *lines, sep="\n    ", flush=True)


def fetch():
    """These are pure Python, so wheels from any machine will do."""
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", WHEELS]
    return subprocess.call([*pip, "--constraint", ROOT / "constraints.txt", *PURE_PYTHON])


def environment_with_wheels(folder):
    for wheel in sorted(WHEELS.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))
    return os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "MPLBACKEND": "Agg"}


def find_parts(environment):
    """Whether torch sees a GPU, and the parts. Exits, with the cause, if labkit does not import."""
    asked = subprocess.run([sys.executable, "-c", _ASK], env=environment, capture_output=True, text=True)
    if asked.returncode:
        cause = "".join(asked.stderr.splitlines()[-1:])
        sys.exit(f"labkit does not import. {cause}\n`.ci/gpu --help` says what it needs, and how to get it.")
    has_gpu, *groups = asked.stdout.splitlines()[-1].split()
    return has_gpu == "True", list(all_parts(groups))


def run_parts(run, parts, environment, bench_options):
    run.side_by_side([part for part in parts if part.family == "doctor"], environment, 1)
    if not run.with_outcome(FAILED):  # Or every other part would fail for the same reason.
        workers = max(1, min(usable_cores(), int(available_memory() / BYTES_PER_PART)))
        run.side_by_side([p for p in parts if p.family not in ("doctor", "bench")], environment, workers)
        for part in parts:
            if part.family == "bench":
                run.benchmark(part, environment, bench_options)
    failed, unfinished = run.with_outcome(FAILED), run.with_outcome(UNFINISHED)
    print(f"\n{len(run.with_outcome(PASSED))} of {len(parts)} parts passed. Results: {run.path}")
    if failed:
        print("FAILED:", *failed)
    if unfinished:
        print("Time ran out. To go on: bash .ci/gpu", shlex.join([*unfinished, *bench_options]))
    return 1 if failed else 3 if unfinished else 0


def main():
    parser = argparse.ArgumentParser(
        ".ci/gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="PART", help="such as tests, tests:ops or lesson:04")
    parser.add_argument("--list", action="store_true", help="name the parts")
    parser.add_argument("--fetch", action="store_true", help=f"download {', '.join(PURE_PYTHON)} to .wheels")
    parser.add_argument("--minutes", type=float, default=9.5, help="for the whole command (default: 9.5)")
    parser.add_argument("--label", help="the benchmark's name in labkit.plot_benchmarks")
    parser.add_argument("--quick", action="store_true", help="a smaller benchmark")
    options = parser.parse_args()
    if options.fetch:
        return fetch()
    folder = Path(os.environ.get("OUT", "."))
    run = Run(folder / time.strftime("labkit-gpu-%Y%m%d-%H%M%S.json"), options.minutes)
    with tempfile.TemporaryDirectory() as packages:
        environment = environment_with_wheels(packages)
        has_gpu, parts = find_parts(environment)
        if options.list:
            print(*(part.name for part in parts), sep="\n")
            return 0
        chosen = {name: [p for p in parts if f"{p.name}:".startswith(f"{name}:")] for name in options.names}
        if unknown := [name for name, found in chosen.items() if not found]:
            parser.error(f"there is no part {unknown[0]}. --list names them.")
        if not has_gpu:
            sys.exit("torch sees no CUDA device. `labkit doctor` says why.")
        folder.mkdir(parents=True, exist_ok=True)
        parts = [part for part in parts if not chosen or any(part in found for found in chosen.values())]
        bench_options = ["--label", options.label] * bool(options.label) + ["--quick"] * options.quick
        return run_parts(run, parts, environment, bench_options)


if __name__ == "__main__":
    sys.exit(main())
