"""Finding out what works here. Any package may be missing or broken, so each is imported on its own."""

import contextlib
import ctypes
import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

_IMPORTED = ("numpy", "torch", "numba", "numba.cuda", "matplotlib")
# Packages that only a part of the kit needs, and what is lost without them.
OPTIONAL = {
    "JupyterLab": (("jupyterlab", "ipykernel"), "`labkit start` cannot open the lessons"),
    "widgets": (
        ("ipywidgets", "jupyterlab_widgets", "anywidget"),
        "plots have no sliders and no Stop button",
    ),
    "molecules": (("ase",), "there are no molecules"),
    "volumes": (("nibabel", "tifffile", "imagecodecs"), "some scans do not open"),
}
# NVIDIA's packages, by the names that pip knows. Only CUDA 12's have a suffix.
CUDA_13_COMPILER = (
    "nvidia-nvvm",
    "nvidia-cuda-nvrtc",
    "nvidia-nvjitlink",
    "nvidia-cuda-runtime",
    "nvidia-cuda-cccl",
)


@dataclass
class SystemFacts:
    """A fault is an error's type and message, and None where nothing went wrong."""

    platform: str
    versions: dict[str, str] = field(default_factory=dict)  # Of what is installed, by import name.
    import_faults: dict[str, str] = field(default_factory=dict)
    missing_torch_names: list[str] = field(default_factory=list)
    driver_cuda: tuple[int, int] | None = None  # The newest CUDA that NVIDIA's driver supports.
    torch_cuda: tuple[int, int] | None = None  # The CUDA that torch was built for.
    gpu: str | None = None
    visible_devices: str | None = None
    launched: bool = False
    cpu_fault: str | None = None
    gpu_fault: str | None = None
    nvidia_compiler_fault: str | None = None
    cxx: str = "g++"
    has_cxx: bool = False
    has_python_headers: bool = False


def gather() -> SystemFacts:
    facts = SystemFacts(sys.platform, driver_cuda=driver_cuda())
    facts.visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    # The compiler that torch.compile calls for CPU tensors.
    facts.cxx = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    facts.has_cxx = shutil.which(facts.cxx) is not None
    facts.has_python_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    for name in (*_IMPORTED, "numba_cuda", *(name for names, _ in OPTIONAL.values() for name in names)):
        if "." not in name and importlib.util.find_spec(name):
            facts.versions[name] = _version(name) or "(unknown version)"
    facts.versions |= {
        name: found for name in ("cuda-bindings", *CUDA_13_COMPILER) if (found := _version(name))
    }
    for name in _IMPORTED:
        if name.partition(".")[0] not in facts.import_faults and (
            fault := _fault(importlib.import_module, name)
        ):
            facts.import_faults[name] = fault
    if not facts.import_faults:
        facts.import_faults = _faults_in_the_kit()
    if not facts.import_faults.keys() - {"matplotlib"}:
        _try_kernels(facts)
    return facts


def _faults_in_the_kit() -> dict[str, str]:
    """Whatever else the ops and lessons import, under its own name if it is missing."""
    try:
        for name in ("labkit.ops", "labkit.lessons", "labkit.widgets"):
            importlib.import_module(name)
    except Exception as error:
        missing = (getattr(error, "name", None) or "") if isinstance(error, ImportError) else ""
        return {missing.partition(".")[0] or "labkit": f"{type(error).__name__}: {error}"}
    return {}


def _try_kernels(facts: SystemFacts) -> None:
    import torch

    from labkit.base import torch_internals

    facts.missing_torch_names = torch_internals.missing_names()
    if torch.version.cuda:
        major, minor = torch.version.cuda.split(".")[:2]
        facts.torch_cuda = int(major), int(minor)
    facts.launched = True
    facts.cpu_fault = _fault(launch_a_kernel, "cpu")
    facts.nvidia_compiler_fault = _nvidia_compiler_fault()
    if torch.cuda.is_available():
        facts.gpu = "the GPU"
        with contextlib.suppress(RuntimeError):  # The launch below reports the same fault.
            facts.gpu = torch.cuda.get_device_name()
        facts.gpu_fault = _fault(launch_a_kernel, "cuda")


def _fault(action: Callable[[str], object], argument: str) -> str | None:
    try:
        action(argument)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip()}"
    return None


def _version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


def driver_cuda() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        failed = driver.cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return None if failed or not version.value else (version.value // 1000, version.value % 1000 // 10)


def launch_a_kernel(device: str) -> None:
    import torch
    from numba import cuda

    from labkit.runtime import launch

    @cuda.jit
    def add_index(x: torch.Tensor, out: torch.Tensor) -> None:
        i = cuda.grid(1)
        if i < x.size:
            out[i] = x[i] + i

    x = torch.arange(1000, dtype=torch.float32, device=device)
    out = torch.zeros_like(x)
    launch(add_index, 8, 128, x, out)
    if not torch.equal(out, 2 * x):
        raise ArithmeticError("the kernel ran, but its result is wrong")


def _nvidia_compiler_fault() -> str | None:
    name = "labkit.inspecting"
    return _fault(importlib.import_module, name) or sys.modules[name].compiler_fault()
