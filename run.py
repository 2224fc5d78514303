#!/usr/bin/env python3
"""Set up .venv beside this file, then open the lessons or run the tests.

python3 run.py start [DIR] [JupyterLab options]    open the lessons
python3 run.py test [pytest options]               run every test and every notebook
python3 run.py test --quick [pytest options]       leave out the slow tests and the notebooks
python3 run.py doctor | export | bench [options]   run another labkit command
python3 run.py setup                               only install, with the test and lint tools
"""

import ctypes
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

# This file keeps to syntax that an old Python 3 can parse, so that the message below is reached.
if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        f"labkit needs Python 3.11 or newer, but this is {sys.version.split()[0]}. "
        "Install a newer one from python.org, and run this file with it."
    )

ROOT = Path(__file__).resolve().parent
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
WINDOWS = sys.platform == "win32"
COMMANDS = ("start", "test", "doctor", "export", "bench", "setup")


def venv_python() -> str:
    return str(ROOT / ".venv" / ("Scripts/python.exe" if WINDOWS else "bin/python"))


def succeeds(command: list[str], quiet: bool = False) -> bool:
    output = subprocess.DEVNULL if quiet else None
    try:
        return subprocess.run(command, cwd=ROOT, stdout=output, stderr=output).returncode == 0
    except OSError:
        return False


def has_nvidia_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if WINDOWS else "libcuda.so.1")
    except OSError:
        return False
    return True


def has_own_index() -> bool:
    """Whether pip's configuration files or environment variables say where packages come from."""
    settings = subprocess.run([venv_python(), "-m", "pip", "config", "list"], capture_output=True).stdout
    return re.search(rb"^[^=]*(index-url|find-links|no-index)=", settings, re.MULTILINE) is not None


def install(extras: set[str]) -> None:
    pip = [venv_python(), "-m", "pip"]
    make_venv = [sys.executable, "-m", "venv", str(ROOT / ".venv")]
    if not (succeeds([*pip, "--version"], quiet=True) or succeeds(make_venv)):
        sys.exit(
            f"Could not make {ROOT / '.venv'}. If it exists, delete it and try again. "
            "On Debian and Ubuntu, first: sudo apt install python3-venv"
        )
    pip_install = [*pip, "install", "--constraint", "constraints.txt"]
    # On Linux, PyPI's torch brings gigabytes of CUDA libraries. Elsewhere it is a CPU build already.
    if sys.platform == "linux" and not has_nvidia_driver() and not has_own_index():
        cpu_torch = ["--no-deps", "--retries", "1", "--index-url", CPU_INDEX, "torch"]
        if not succeeds([*pip_install, *cpu_torch]):
            print("PyTorch's CPU build is out of reach; taking the larger default build.", flush=True)
    # One command, so that pip picks a CUDA compiler that agrees with torch's CUDA libraries.
    if not succeeds([*pip_install, "--editable", f".[{','.join(sorted(extras))}]" if extras else "."]):
        sys.exit("The installation failed; pip's reason is above. Running this again resumes it.")


def set_up(extras: set[str]) -> None:
    """Install, unless a finished installation from the same files already has these extras."""
    stamp = ROOT / ".venv" / "labkit-installed.json"
    inputs = [bytes(ROOT), *((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))]
    digest = hashlib.sha256(b"\0".join(inputs)).hexdigest()
    try:
        installed = set(json.loads(stamp.read_text())[digest])
    except (OSError, ValueError, KeyError, TypeError):
        installed = None
    if installed is not None and extras <= installed and os.path.exists(venv_python()):
        return
    extras = extras | (installed or set())
    print(f"Installing into {stamp.parent}. This takes a few minutes, once.", flush=True)
    stamp.unlink(missing_ok=True)
    install(extras)
    stamp.write_text(json.dumps({digest: sorted(extras)}))


def extras_for(command: str) -> set[str]:
    if command in ("test", "setup"):
        return {"cu13", "test", "dev"} if command == "setup" else {"cu13", "test"}
    return {"cu13"} if has_nvidia_driver() else set()


def pytest_arguments(options: list[str]) -> list[str]:
    if "--quick" in options:
        selection = ["-m", "not slow"]
    else:
        # As testpaths, so that a path among the options replaces both.
        selection = ["--nbval", "--nbval-current-env", "-o", "testpaths=tests notebooks"]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # loadscope keeps a notebook's cells in order on one worker.
    workers = ["-n", "2", "--dist", "loadscope"] if cores > 1 else []
    return ["pytest", *selection, *workers, *(option for option in options if option != "--quick")]


def hand_over(module_and_arguments: list[str], environment: dict[str, str]) -> int:
    command = [venv_python(), "-m", *module_and_arguments]
    path = os.pathsep.join([os.path.dirname(venv_python()), environment.get("PATH", os.defpath)])
    environment = {**environment, "PATH": path}
    if not WINDOWS:
        os.execve(command[0], command, environment)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the child too, which decides.
    return subprocess.run(command, env=environment).returncode


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in COMMANDS:
        asked = arguments[:1] in ([], ["-h"], ["--help"])
        print(__doc__ if asked else f"Unknown command {arguments[0]!r}.\n\n{__doc__}")
        return 0 if asked else 2
    command, *options = arguments
    set_up(extras_for(command))
    if command == "setup":
        return 0
    if command != "test":
        return hand_over(["labkit", *arguments], dict(os.environ))
    os.chdir(ROOT)
    # Two threads a worker keep the threaded paths under test. Idle ones sleep, or they would spin on the
    # other worker's core.
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    return hand_over(pytest_arguments(options), {**threads, **os.environ})


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
