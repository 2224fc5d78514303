import dataclasses
import importlib.util
import sys
from types import SimpleNamespace

import pytest

import labkit.runtime
from labkit.cli import doctor, main, probing
from labkit.cli.probing import SystemFacts

VERSIONS = {
    "numpy": "2.4.6",
    "torch": "2.13.0+cu130",
    "numba": "0.68.1",
    "numba_cuda": "0.30.4",
    "matplotlib": "3.11.2",
    "anywidget": "0.11.0",
    "ase": "3.30.0",
    "nibabel": "5.5.0",
    "tifffile": "2026.3.3",
    "imagecodecs": "2026.3.6",
    "jupyterlab": "4.7.0",
    "ipykernel": "7.4.0",
    "ipywidgets": "8.1.9",
    "jupyterlab_widgets": "3.0.17",
}
HEALTHY = SystemFacts(
    "linux",
    VERSIONS,
    driver_cuda=(13, 0),
    torch_cuda=(13, 0),
    gpu="a made-up GPU",
    launched=True,
    has_cxx=True,
    has_python_headers=True,
)
NO_GPU = {"gpu": None, "driver_cuda": None}


def versions(**changes):
    return {"versions": {name: version for name, version in (VERSIONS | changes).items() if version}}


def broken(name, fault):
    return {"import_faults": {name: fault}, "launched": False}


CUDA_13 = versions(**{"nvidia-nvvm": "13.5.79", "nvidia-nvjitlink": "13.5.79"})
FAULTS = {
    "no driver": (NO_GPU, 0, ["Back end: compiled CPU. There is no NVIDIA driver.", "install its driver"]),
    "macOS": (
        {**NO_GPU, "platform": "darwin", "nvidia_compiler_fault": "x", **versions(numba_cuda=None)},
        0,
        ["compiled CPU. macOS has no CUDA.", "none for macOS"],
    ),
    "CPU torch": ({"gpu": None, "torch_cuda": None}, 0, ["this torch has no CUDA", "whl/cu130"]),
    "torch newer than the driver": (
        {"gpu": None, "driver_cuda": (12, 4)},
        0,
        ["built for CUDA 13.0, but the driver stops at CUDA 12.4", "torch==2.13.0 ", "cu126", "[cu12]"],
    ),
    "ancient driver": ({"gpu": None, "driver_cuda": (11, 8)}, 0, ["CUDA 11.8", "Update the NVIDIA driver"]),
    "hidden GPU": ({"gpu": None, "visible_devices": ""}, 0, ["CUDA_VISIBLE_DEVICES= leaves torch no GPU"]),
    "driver without GPU": ({"gpu": None}, 0, ["--gpus all"]),
    "compiler and torch disagree": (
        {"torch_cuda": (12, 6), "gpu_fault": "LinkerError: bad PTX"},
        1,
        ["LinkerError: bad PTX", '"numba-cuda[cu12]"', "CUDA_VISIBLE_DEVICES=-1"],
    ),
    "another maker's GPU": ({"torch_cuda": None, "gpu_fault": "x"}, 1, ["NVIDIA GPUs only"]),
    "no CUDA compiler": ({**NO_GPU, "nvidia_compiler_fault": "no NVVM"}, 0, ["no NVVM", "numba-cuda[cu13]"]),
    "NumPy too new for numba-cuda alone": (
        {**NO_GPU, **versions(numpy="2.10.0")},
        0,
        ['install "numpy<2.5"'],
    ),
    "NumPy too new for numba": (
        {**broken("numba", "ImportError: needs NumPy 2.5 or less"), **versions(numpy="2.6.0rc1")},
        1,
        ["2.6.0rc1 does not suit it", '"numpy>=2.0,<2.6"'],
    ),
    "no torch": ({**broken("torch", "x"), **versions(torch=None)}, 1, ["pip install torch"]),
    "damaged torch": (broken("torch", "OSError: DLL"), 1, ["OSError: DLL", "--force-reinstall torch"]),
    "old torch": (versions(torch="2.9.1"), 0, ['"torch>=2.11,<2.14"']),
    "untested torch": (versions(torch="2.14.1"), 0, ["2.14.1 is untested", '"torch>=2.11,<2.14"']),
    "a private name has gone": ({"missing_torch_names": ["torch._C._gone"]}, 0, ["fail: torch._C._gone"]),
    **{
        f"cuda-bindings {old}": (
            {
                **broken("numba.cuda", "ImportError: requires cuda-bindings >="),
                **versions(numpy="2.5.5", **{"cuda-bindings": old}),
            },
            1,
            [f'pip install torch "cuda-core[minimal-sysctk{old[:2]}]"'],
        )
        for old in ("12.9.7", "13.0.3")
    },
    "CUDA 13 on a CUDA 12 driver": (
        {"gpu": None, "driver_cuda": (12, 4), **CUDA_13},
        0,
        ["pip uninstall nvidia-nvvm nvidia-nvjitlink", "cu126", "[cu12]"],
    ),
    "CUDA 13 left beside CUDA 12": (
        {"torch_cuda": (12, 6), **CUDA_13},
        0,
        ["is found first", "pip uninstall nvidia-nvvm nvidia-nvjitlink", "[cu12]"],
    ),
    "CPU launch fails": ({"cpu_fault": "TypingError: x"}, 1, ["TypingError: x", "--upgrade numba"]),
    "no C++ on Linux": ({"has_cxx": False}, 0, ["torch.compile cannot", "apt install g++"]),
    "no C++ on macOS": ({"has_cxx": False, "platform": "darwin"}, 0, ["xcode-select --install"]),
    "no C++ on Windows": ({"has_cxx": False, "platform": "win32"}, 0, ["Build Tools"]),
    "no Python.h": ({"has_python_headers": False}, 0, ["python3-dev"]),
    "no widgets": (versions(ipywidgets=None), 0, ["no sliders", "pip install ipywidgets"]),
    "no widget front end": (versions(jupyterlab_widgets=None), 0, ["pip install jupyterlab_widgets"]),
    "old widgets": (versions(ipywidgets="7.8.1"), 0, ['"ipywidgets>=8.1"']),
    "no Jupyter": (versions(jupyterlab=None, ipykernel=None), 0, ["pip install jupyterlab ipykernel"]),
    "no NIfTI": (versions(nibabel=None), 0, ["pip install nibabel"]),
    "no molecules": (versions(ase=None), 0, ["pip install ase"]),
}


@pytest.fixture
def examine(monkeypatch, capsys):
    def run(**changes):
        monkeypatch.setattr(doctor, "gather", lambda: dataclasses.replace(HEALTHY, **changes))
        return main(["doctor"]), capsys.readouterr().out

    return run


def test_a_healthy_machine_needs_no_fix(examine):
    status, said = examine()
    assert status == 0 and "Fix:" not in said and "Back end: CUDA on a made-up GPU" in said


@pytest.mark.parametrize(("changes", "expected_status", "phrases"), FAULTS.values(), ids=FAULTS)
def test_each_fault_gets_its_fix(examine, changes, expected_status, phrases):
    status, said = examine(**changes)
    assert status == expected_status == ("cannot run" in said)
    assert [phrase for phrase in phrases if phrase not in said] == []


@pytest.mark.slow
def test_the_real_machine_launches_a_kernel(capsys):
    with labkit.count_launches() as launches:
        assert main(["doctor"]) == 0
    assert launches.count >= 1 and "Back end:" in capsys.readouterr().out


def test_a_kernel_that_computes_nothing_is_caught(monkeypatch):
    monkeypatch.setattr(labkit.runtime, "launch", lambda *args: None)
    with pytest.raises(ArithmeticError):
        probing.launch_a_kernel("cpu")


def test_missing_pieces_are_found(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "ipywidgets" and find_spec(name))
    monkeypatch.setitem(sys.modules, "numba.cuda", None)
    monkeypatch.setenv("CXX", "no-such-compiler")
    facts = probing.gather()
    assert list(facts.import_faults) == ["numba.cuda"] and not facts.launched and not facts.has_cxx
    assert "ipywidgets" not in facts.versions and "torch" in facts.versions


def test_a_package_that_the_ops_import_is_needed(monkeypatch, capsys):
    import_module = importlib.import_module
    monkeypatch.setattr(
        importlib,
        "import_module",
        lambda name: import_module("absent.part" if name == "labkit.ops" else name),
    )
    assert main(["doctor"]) == 1 and "pip install absent" in capsys.readouterr().out


@pytest.mark.parametrize(("status", "expected"), [(0, (12, 4)), (34, None)])
def test_the_drivers_version_is_decoded(monkeypatch, status, expected):
    def get_version(pointer):
        pointer._obj.value = 12040
        return status

    monkeypatch.setattr(probing.ctypes, "CDLL", lambda name: SimpleNamespace(cuDriverGetVersion=get_version))
    assert probing.driver_cuda() == expected
