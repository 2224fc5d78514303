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
if not (3, 11) <= sys.version_info < (3, 15):
    sys.exit(
        f"labkit needs Python 3.11 to 3.14, but this is {sys.version.split()[0]}"
        f"{', for which there is no numba-cuda' if sys.version_info >= (3, 15) else ''}. "
        "Install one of those from python.org, and run this file with it."
    )

ROOT = Path(__file__).resolve().parent
TORCH_INDEX = "https://download.pytorch.org/whl/"
# torch's build for each major version of CUDA, where 0 is none.
TORCH_BUILDS = {0: "cpu", 12: "cu126", 13: "cu130"}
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


def driver_cuda() -> int:
    """The major version of the newest CUDA that NVIDIA's driver runs, or 0 with no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("nvcuda.dll" if WINDOWS else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return 0
    return version.value // 1000


def pip_says(*arguments: str) -> str:
    result = subprocess.run([venv_python(), "-m", "pip", *arguments], capture_output=True)
    return result.stdout.decode(errors="replace")


def has_own_index() -> bool:
    """Whether pip's configuration files or environment variables say where packages come from."""
    return bool(
        re.search(r"^[^=]*(index-url|find-links|no-index)=", pip_says("config", "list"), re.MULTILINE)
    )


def installed_packages() -> dict[str, str]:
    lines = pip_says("list", "--format=freeze").lower().replace("_", "-").split()
    return dict(line.split("==", 1) for line in lines if "==" in line)


def cuda_of_torch(version: str) -> int:
    """A build from PyTorch's index is tagged, as in 2.13.0+cu126. PyPI's has CUDA 13, on Linux only."""
    tag = version.partition("+")[2]
    if tag:
        return int(tag[2:4]) if re.match(r"cu\d\d", tag) else 0
    return 13 if sys.platform == "linux" else 0


def choose_torch(pip_install: list[str], driver: int) -> int:
    """Install a torch that suits the driver, if pip would not. Returns the CUDA for the compiler."""
    wanted = max(cuda for cuda in TORCH_BUILDS if cuda <= driver)
    if driver and not wanted:
        print(f"The NVIDIA driver stops at CUDA {driver}, so kernels run on the CPU until it is updated.")
    present = installed_packages().get("torch")
    options = ["--no-deps", "--retries", "1"]
    if present and (not wanted or 0 < cuda_of_torch(present) <= wanted):
        build = present.partition("+")[2]  # The same build, should constraints.txt name a newer version.
    elif present or wanted != cuda_of_torch(""):
        build, options = TORCH_BUILDS[wanted], [*options, "--force-reinstall"]
    else:
        build = ""
    if build and not has_own_index():
        if not succeeds([*pip_install, *options, "--index-url", TORCH_INDEX + build, "torch"]):
            print(f"PyTorch's {build} build is out of reach; taking the default one.", flush=True)
    elif not present and wanted == 12:
        # The user's own source decides, and only the torch that it gives can say what it is.
        succeeds([*pip_install, "--no-deps", "torch"])
    cuda = cuda_of_torch(installed_packages().get("torch", ""))
    if wanted and not 0 < cuda <= wanted:
        print("This torch cannot use your GPU. `python3 run.py doctor` says which one can.", flush=True)
    return cuda or wanted or 13


def remove_other_cuda(pip: list[str], cuda: int) -> None:
    """CUDA 13's compiler is found before CUDA 12's, and a CUDA 12 driver cannot load what it makes."""
    installed = installed_packages()  # Only CUDA 13's libraries have no "-cu12" in their names.
    if cuda == 12 and "nvidia-nvjitlink" in installed:
        # All of them, because the two versions share some folders. The next step brings back CUDA 12's.
        succeeds([*pip, "uninstall", "--yes", *(name for name in installed if name.startswith("nvidia-"))])


def install(extras: set[str], driver: int) -> None:
    pip = [venv_python(), "-m", "pip"]
    make_venv = [sys.executable, "-m", "venv", str(ROOT / ".venv")]
    if not (succeeds([*pip, "--version"], quiet=True) or succeeds(make_venv)):
        sys.exit(
            f"Could not make {ROOT / '.venv'}. If it exists, delete it and try again. "
            "On Debian and Ubuntu, first: sudo apt install python3-venv"
        )
    pip_install = [*pip, "install", "--constraint", "constraints.txt"]
    cuda = choose_torch(pip_install, driver)
    remove_other_cuda(pip, cuda)
    extras = {f"cu{cuda}" if extra == "compiler" else extra for extra in extras}
    # One command, so that pip picks a CUDA compiler that agrees with torch's CUDA libraries.
    if not succeeds([*pip_install, "--editable", f".[{','.join(sorted(extras))}]" if extras else "."]):
        sys.exit("The installation failed; pip's reason is above. Running this again resumes it.")


def set_up(extras: set[str], driver: int) -> None:
    """Install, unless a finished installation for the same files and driver already has these extras."""
    stamp = ROOT / ".venv" / "labkit-installed.json"
    inputs = [
        bytes(ROOT),
        b"%d" % driver,
        *((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")),
    ]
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
    install(extras, driver)
    stamp.write_text(json.dumps({digest: sorted(extras)}))


def extras_for(command: str, driver: int) -> set[str]:
    """The extras that a command needs. "compiler" stands for cu12 or cu13."""
    if command in ("test", "setup"):
        return {"compiler", "test", "dev"} if command == "setup" else {"compiler", "test"}
    return {"compiler"} if driver else set()


def pytest_arguments(options: list[str]) -> list[str]:
    if "--quick" in options:
        selection = ["-m", "not slow"]
    else:
        # As testpaths, so that a path among the options replaces both.
        selection = ["--nbval", "--nbval-current-env", "-o", "testpaths=tests notebooks"]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # loadscope keeps a file on one worker, where its tests share compiled kernels. In their own order the
    # short notebooks come last, so the workers finish together.
    workers = ["-n", "2", "--dist", "loadscope", "--no-loadscope-reorder"] if cores > 1 else []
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
    driver = driver_cuda()
    set_up(extras_for(command, driver), driver)
    if command == "setup":
        return 0
    if command != "test":
        return hand_over(["labkit", *arguments], dict(os.environ))
    os.chdir(ROOT)
    # The tests start dozens of processes. Where Python may not save bytecode, each would compile it anew.
    succeeds([venv_python(), "-m", "compileall", "-q", "labkit", "kernels"])
    # Two threads a worker keep the threaded paths under test. Idle ones sleep, or they would spin on the
    # other worker's core.
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "PASSIVE"}
    return hand_over(pytest_arguments(options), {**threads, **os.environ})


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
