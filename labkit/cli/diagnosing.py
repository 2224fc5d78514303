"""From facts to diagnoses: what works, what does not, and the fix."""

import enum
import re
from collections.abc import Iterator
from typing import NamedTuple

from labkit.cli.probing import CUDA_13_COMPILER, OPTIONAL, SystemFacts

_OLDEST_TORCH, _NEWEST_TORCH = (2, 11), (2, 13)
_NUMPY = "numpy>=2.0,<2.6"
# PyTorch's wheel index for each major version of CUDA.
_TORCH_BUILDS = {12: "cu126", 13: "cu130"}
_RESTART = "Then restart JupyterLab, if it is running."
_USE_THE_CPU = "To work on the CPU meanwhile, set the environment variable CUDA_VISIBLE_DEVICES=-1."


class Level(enum.Enum):
    OK = "ok"
    NOTE = "note"  # Something optional is absent.
    WARNING = "warning"  # Something that the user probably wants will not work.
    FAILURE = "FAILED"  # The lessons cannot run.


class Diagnosis(NamedTuple):
    level: Level
    topic: str
    text: str
    fix: str = ""


def diagnose(facts: SystemFacts) -> list[Diagnosis]:
    diagnoses = list(_packages(facts))
    if facts.launched:
        diagnoses += [_cpu(facts), _gpu(facts), _nvidia_compiler(facts)]
    return [*diagnoses, _cxx(facts), *_optional_packages(facts)]


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _packages(facts: SystemFacts) -> Iterator[Diagnosis]:
    for name, fault in facts.import_faults.items():
        if name == "numba" and "NumPy" in fault:
            fix = f'NumPy {facts.versions.get("numpy")} does not suit it: pip install numba "{_NUMPY}"'
        elif name == "numba.cuda" and re.search("cuda.bindings", fault):
            # cuda-core knows how new a cuda-bindings it needs. The major version must stay the one of torch.
            cuda = 12 if facts.versions.get("cuda-bindings", "").startswith("12.") else 13
            fix = f'pip install torch "cuda-core[minimal-sysctk{cuda}]"\n{_RESTART}'
        elif name == "numba.cuda":
            fix = "pip install --upgrade numba numba-cuda"
        elif name == "labkit":
            fix = "In its clone: pip install -c constraints.txt ."
        else:
            fix = f"pip install {'--force-reinstall ' * (name in facts.versions)}{name}"
        yield Diagnosis(Level.FAILURE, name, f"It does not import. {fault}", fix)
    if not facts.import_faults:
        names = [name for name in ("torch", "numba", "numba_cuda", "numpy") if name in facts.versions]
        listing = ", ".join(f"{name.replace('_', '-')} {facts.versions[name]}" for name in names)
        yield Diagnosis(Level.OK, "packages", listing)
    yield from _torch(facts)
    if facts.torch_cuda and facts.torch_cuda[0] == 12 and (removal := _remove_cuda_13(facts)):
        text = "torch has CUDA 12, but CUDA 13's compiler is installed, and is found first."
        yield Diagnosis(Level.WARNING, "CUDA versions", text, removal + _install_compiler(12))
    if _release(facts.versions.get("numpy", "")) >= (2, 5) and "numba_cuda" in facts.versions:
        text = (
            "With 2.5 or newer, numba-cuda compiles for a GPU only once labkit's launch or ops are imported."
        )
        yield Diagnosis(
            Level.NOTE, "numpy", text, 'For programs that use numba.cuda alone: pip install "numpy<2.5"'
        )


def _torch(facts: SystemFacts) -> Iterator[Diagnosis]:
    version = facts.versions.get("torch", "")
    fix = 'pip install "torch>={}.{},<{}.{}"'.format(*_OLDEST_TORCH, _NEWEST_TORCH[0], _NEWEST_TORCH[1] + 1)
    if facts.missing_torch_names:
        names = ", ".join(facts.missing_torch_names)
        text = f"{version} lacks private names that the kit uses, so what needs them will fail: {names}"
        yield Diagnosis(Level.WARNING, "torch", text, fix)
    elif () < _release(version) < _OLDEST_TORCH:
        yield Diagnosis(Level.WARNING, "torch", f"{version} is older than the kit supports.", fix)
    elif _release(version) > _NEWEST_TORCH:
        text = "{} is untested: the newest tested is {}.{}.".format(version, *_NEWEST_TORCH)
        yield Diagnosis(Level.NOTE, "torch", text, f"If something fails: {fix}")


def _remove_cuda_13(facts: SystemFacts) -> str:
    names = [name for name in CUDA_13_COMPILER if name in facts.versions]
    return f"pip uninstall {' '.join(names)}\n" if names else ""


def _install_compiler(cuda: int) -> str:
    # With torch in the same command, pip keeps the CUDA libraries that torch needs.
    return f'pip install torch "numba-cuda[cu{cuda}]" "cuda-core[minimal-sysctk{cuda}]"'


def _cpu(facts: SystemFacts) -> Diagnosis:
    if facts.cpu_fault:
        fix = f'pip install --upgrade numba "{_NUMPY}"'
        return Diagnosis(Level.FAILURE, "CPU kernel", f"The launch failed. {facts.cpu_fault}", fix)
    return Diagnosis(
        Level.OK, "CPU kernel", "A @cuda.jit kernel compiled for the CPU and gave the right result."
    )


def why_no_gpu(facts: SystemFacts) -> Diagnosis:
    def diagnosis(level: Level, text: str, fix: str = "") -> Diagnosis:
        return Diagnosis(level, "GPU", text, fix)

    if facts.platform == "darwin":
        return diagnosis(Level.NOTE, "macOS has no CUDA.")
    if facts.driver_cuda is None:
        fix = "The lessons need none. If this machine has an NVIDIA GPU, install its driver and restart."
        return diagnosis(Level.NOTE, "There is no NVIDIA driver.", fix)
    driver = "CUDA {}.{}".format(*facts.driver_cuda)
    major = min(facts.driver_cuda[0], max(_TORCH_BUILDS))
    if major not in _TORCH_BUILDS:
        return diagnosis(Level.WARNING, f"The driver stops at {driver}.", "Update the NVIDIA driver.")
    version = facts.versions["torch"].partition("+")[0]
    reinstall = (
        f"{_remove_cuda_13(facts) if major == 12 else ''}pip uninstall torch\n"
        f"pip install torch=={version} --index-url https://download.pytorch.org/whl/{_TORCH_BUILDS[major]}\n"
        f"{_install_compiler(major)}"
    )
    if facts.torch_cuda is None:
        return diagnosis(Level.WARNING, f"The driver has {driver}, but this torch has no CUDA.", reinstall)
    if facts.torch_cuda[0] > facts.driver_cuda[0]:
        text = "torch is built for CUDA {}.{}, but the driver stops at {}.".format(*facts.torch_cuda, driver)
        return diagnosis(Level.WARNING, text, f"Update the NVIDIA driver, or:\n{reinstall}")
    if facts.visible_devices is not None:
        text = f"CUDA_VISIBLE_DEVICES={facts.visible_devices} leaves torch no GPU."
        return diagnosis(Level.NOTE, text, "Unset it to use one.")
    fix = "See whether nvidia-smi lists one. A Docker container needs --gpus all."
    return diagnosis(Level.WARNING, f"The driver has {driver}, but torch finds no GPU.", fix)


def _compiler_fix(facts: SystemFacts) -> str:
    cuda = facts.torch_cuda[0] if facts.torch_cuda else 13
    return (_remove_cuda_13(facts) if cuda == 12 else "") + _install_compiler(cuda)


def _gpu(facts: SystemFacts) -> Diagnosis:
    if facts.gpu is None:
        return why_no_gpu(facts)
    if facts.gpu_fault is None:
        return Diagnosis(Level.OK, "GPU", f"The same kernel gave the right result on {facts.gpu}.")
    if facts.torch_cuda is None:
        fix = "numba.cuda runs on NVIDIA GPUs only, and this torch is built for another kind."
    else:
        fix = f"NVIDIA's compiler must match torch's CUDA {facts.torch_cuda[0]}:\n{_compiler_fix(facts)}"
    text = f"torch sees {facts.gpu}, but the launch failed. {facts.gpu_fault}"
    return Diagnosis(Level.FAILURE, "GPU", text, f"{fix}\n{_USE_THE_CPU}")


def _nvidia_compiler(facts: SystemFacts) -> Diagnosis:
    topic, loss = "CUDA compiler", "inspect_kernel shows memory sectors, but no registers or instructions."
    if facts.nvidia_compiler_fault is None:
        return Diagnosis(Level.OK, topic, "NVIDIA's compiler made a cubin.")
    if facts.platform == "darwin":
        return Diagnosis(Level.NOTE, topic, f"There is none for macOS, so {loss}")
    cause = facts.nvidia_compiler_fault if "numba_cuda" in facts.versions else "numba-cuda is not installed."
    return Diagnosis(Level.NOTE, topic, f"Without it, {loss}\n{cause}", _compiler_fix(facts))


def _cxx(facts: SystemFacts) -> Diagnosis:
    topic, loss = "C++ compiler", "so torch.compile cannot build CPU code."
    if not facts.has_cxx:
        fix = {
            "darwin": "xcode-select --install",
            "win32": "Install Visual Studio's C++ Build Tools, and start from their x64 command prompt.",
        }.get(facts.platform, "Install g++, for example: sudo apt install g++")
        return Diagnosis(Level.NOTE, topic, f"{facts.cxx} is not on PATH, {loss}", fix)
    if not facts.has_python_headers:
        fix = "Install Python's headers, for example: sudo apt install python3-dev"
        return Diagnosis(Level.NOTE, topic, f"Python.h is missing, {loss}", fix)
    return Diagnosis(Level.OK, topic, f"torch.compile has {facts.cxx}.")


def _optional_packages(facts: SystemFacts) -> Iterator[Diagnosis]:
    for topic, (names, loss) in OPTIONAL.items():
        if missing := [name for name in names if name not in facts.versions]:
            text = f"Without {' and '.join(missing)}, {loss}."
            yield Diagnosis(Level.WARNING, topic, text, f"pip install {' '.join(missing)}\n{_RESTART}")
        elif topic == "widgets" and () < _release(facts.versions["ipywidgets"]) < (8, 1):
            text = f"ipywidgets {facts.versions['ipywidgets']} is older than the kit supports."
            yield Diagnosis(Level.WARNING, topic, text, f'pip install "ipywidgets>=8.1"\n{_RESTART}')
        else:
            yield Diagnosis(Level.OK, topic, f"{names[0]} {facts.versions[names[0]]}")
