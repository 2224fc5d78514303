import contextlib
import gc
import os
import tempfile

import pytest
import torch

import labkit

# Compiling makes many lasting objects, which Python would spend a tenth of its time rescanning.
gc.set_threshold(50_000)
# Inductor would otherwise build and load a test program for each of the CPU's instruction sets.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")


def pytest_configure(config):
    """The workers and the notebooks share one cache of compiled kernels, which starts empty."""
    if getattr(config.option, "numprocesses", None) and "NUMBA_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["NUMBA_CACHE_DIR"] = folder.name


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="session")
def _imports_frozen():
    """What the imports made is never garbage, and makes up most of a full collection's work."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        "tuned",
        pytest.param("source", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def op_device(request):
    """The device for an op test, with each of the CPU's two compiled back ends chosen in turn."""
    on_gpu = request.param == "cuda"
    with contextlib.nullcontext() if on_gpu else labkit.cpu_backend(request.param):
        yield "cuda" if on_gpu else "cpu"


@pytest.fixture
def briefly(monkeypatch):
    """Cut each sweep to its smallest point and each live fit to two steps. nbval runs them in full."""
    from labkit.lessons.pictures import lesson10

    sweep, fit = labkit.sweep, lesson10.LiveFit

    def brief_sweep(*args, over=None, **options):
        over = over and {name: values[:1] for name, values in over.items()}
        return sweep(*args, over=over, **options | {"defaults": None, "min_seconds": 0})

    monkeypatch.setattr(labkit, "sweep", brief_sweep)
    monkeypatch.setattr(lesson10, "LiveFit", lambda start, **options: fit(start, **options | {"steps": 2}))
