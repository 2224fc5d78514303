"""The parts of a GPU run, and what each one's ending means."""

import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PASSED, SKIPPED, FAILED, UNFINISHED = "passed", "skipped", "FAILED", "unfinished"
# Exit statuses: two of pytest's, a lesson's for a missing package, and the one asked of the sanitizer.
NOT_COLLECTED, NO_TESTS, LACKS_A_PACKAGE, FAULT_FOUND = 2, 5, 77, 86
_ASKS_FOR_A_DEVICE = re.compile(r"mark\.gpu|(^ +|[(,] ?)(op_)?device[,)]", re.MULTILINE)
_NO_DATA_PACKAGE = re.compile(r"ModuleNotFoundError: No module named '(ase|nibabel)\b")


@dataclass
class Part:
    name: str
    command: list[str]
    # If this fails, the part's tool does not work on this machine, which says nothing about labkit.
    trial: list[str] | None = None

    @property
    def family(self):
        return self.name.partition(":")[0]


def all_parts(bench_groups):
    python = [sys.executable, "-m"]
    yield Part("doctor", [*python, "labkit", "doctor"])
    for tool in ("memcheck", "racecheck", "synccheck"):
        sanitizer = [_sanitizer(), "--tool", tool, "--error-exitcode", str(FAULT_FOUND)]
        # numba asks the driver questions that may have an error for an answer.
        sanitizer += ["--report-api-errors", "no"] * (tool == "memcheck")
        trial = [*sanitizer, sys.executable, "-c", "import torch; torch.ones(1, device='cuda').sum().item()"]
        yield Part(f"sanitizer:{tool}", [*sanitizer, *python, "tests.runtime.every_kernel", "cuda"], trial)
    # Only these files are collected, since others import Jupyter.
    for path in sorted((ROOT / "tests").glob("*/test_*.py")):
        if _ASKS_FOR_A_DEVICE.search(path.read_text(encoding="utf-8")):
            name = f"tests:{path.parent.name}:{path.stem.removeprefix('test_')}"
            yield Part(name, [*python, "pytest", "-q", "-rfEs", "-m", "gpu", str(path)])
    for path in sorted((ROOT / "notebooks").glob("*.ipynb")):
        number = re.match(r"\D*\d+|.*", path.stem)[0]
        yield Part(f"lesson:{number}", [*python, "tests.lessons.without_jupyter", str(path)])
    for group in bench_groups:
        yield Part(f"bench:{group}", [*python, "labkit", "bench", group, "--device", "cuda"])


def _sanitizer():
    return shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"


def execute(command, environment, seconds_left):
    """The exit status, or None once `seconds_left()` has run out, and all that the command printed."""
    with tempfile.TemporaryFile() as log:
        try:
            process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=subprocess.STDOUT)
        except OSError as error:
            return 127, str(error)
        status = None
        while status is None and seconds_left() > 0:
            with contextlib.suppress(psutil.TimeoutExpired):
                status = process.wait(min(1, max(0, seconds_left())))
        if status is None:
            for each in (*process.children(recursive=True), process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        log.seek(0)
        return status, log.read().decode(errors="replace")


def outcome_of(part, environment, seconds_left):
    """Run a part. Gives its outcome, the reason for that, and its output."""
    if seconds_left() <= 0:
        return UNFINISHED, "not started", ""
    if part.family == "sanitizer":  # torch's cache would hide a stray access inside one large allocation.
        environment = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    status, output = execute(part.trial, environment, seconds_left) if part.trial else (0, "")
    if status:
        return SKIPPED, "its tool cannot start on this machine", output
    if status is not None:
        status, output = execute(part.command, environment, seconds_left)
    if status is None:
        return UNFINISHED, "out of time", output
    if status == NO_TESTS and part.family == "tests":
        return SKIPPED, "it holds no GPU test", ""
    # Among tests that ran, one that lacked a package must not hide another's failure.
    is_whole = part.family != "tests" or status == NOT_COLLECTED
    if status == LACKS_A_PACKAGE or (status and is_whole and _NO_DATA_PACKAGE.search(output)):
        return SKIPPED, "it needs ASE or nibabel: see --fetch", output
    if status == FAULT_FOUND:
        return FAILED, "the sanitizer found a fault", output
    if status:
        return FAILED, f"exit status {int(status)}", output
    if skip := re.search(r"is skipped: (.*)", output) if part.family == "bench" else None:
        return SKIPPED, skip[1], output
    return PASSED, "", output
