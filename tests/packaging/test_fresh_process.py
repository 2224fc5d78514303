"""What only a new process can show. Its imports take seconds, so one process goes through every stage."""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from labkit.inspecting import compiler_fault
from tests.cli.test_main import JUPYTER
from tests.packaging.test_imports import DRAWING

pytestmark = pytest.mark.slow

STAGES = {
    "numpy 2.5": """
import numpy, numba.np.arrayobj  # numba itself goes by the version number.
vars(numpy).pop("row_stack", None)
from labkit import inspecting
print(inspecting.compiler_fault())
""",
    "measuring": """
import labkit.measuring, torch
old = [torch.ones(99) for _ in range(9)]
labkit.measuring.peak_bytes(old.pop)
labkit.measure(torch.ones, 9, min_seconds=0)
""",
    "training": """
import labkit.batching
labkit.ops.segment_reduce(torch.ones(3, requires_grad=True), torch.tensor([0, 3])).sum().backward()
""",
    "no Jupyter": """
assert not sys.modules.keys() & JUPYTER
sys.modules.update(dict.fromkeys(JUPYTER))
import labkit.bench.command, labkit.cli
assert labkit.cli.main(["doctor"]) == 0
from functools import partial
from tests.lessons import without_jupyter
labkit.sweep = partial(labkit.sweep, min_seconds=0)
assert without_jupyter.main(Path("notebooks/00_tour.ipynb").resolve()) == 0
""",
}
START = f"import sys\nfrom pathlib import Path\nJUPYTER = {JUPYTER.split()}"
END_OF_STAGE = 'print("<loaded", *sys.modules, end=">", flush=True)'


class Stage(NamedTuple):
    printed: str  # On either stream.
    loaded: set[str]


@pytest.fixture(scope="module")
def stages():
    script = START + "".join(code + END_OF_STAGE for code in STAGES.values())
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, re.sub("<loaded .*?>", "", result.stdout)
    parts = zip(STAGES, re.findall("(?s)(.*?)<loaded (.*?)>", result.stdout), strict=True)
    return {name: Stage(printed, set(loaded.split())) for name, (printed, loaded) in parts}


def test_cuda_compiles_without_the_name_that_numpy_2_5_removed(stages):
    assert stages["numpy 2.5"].printed.strip() == str(compiler_fault())


def test_measuring_prints_nothing(stages):
    assert stages["measuring"].printed == ""


def test_measuring_and_training_load_no_plotting_stack(stages):
    assert "labkit_kernels" in stages["training"].loaded and not stages["training"].loaded & DRAWING


def test_what_a_gpu_run_starts_needs_no_jupyter(stages):
    """The doctor, the benchmark, and the tour, which has pictures, a check and a sweep."""
    printed = stages["no Jupyter"].printed
    assert "Back end:" in printed and "pip install jupyterlab ipykernel" in printed
