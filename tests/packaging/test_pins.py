import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from labkit.cli import diagnosing

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins(path):
    lines = [line for line in (ROOT / path).read_text().splitlines() if line[:1].isalpha()]
    return {name: Version(version) for name, version in (line.split("==") for line in lines)}


def test_every_dependency_is_pinned_within_its_range():
    pinned = pins("constraints.txt")
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            # Each CUDA build of torch chooses its own.
            if requirement.name != "cuda-bindings":
                assert pinned[requirement.name] in requirement.specifier


@pytest.mark.parametrize(
    ("name", "refused", "accepted"),
    [
        ("cuda-bindings", ["12.9.7", "13.0.3", "13.4.1"], ["12.9.8", "13.5.0"]),
        ("numba", ["1.0"], []),
        ("numba-cuda", ["1.0"], []),
    ],
)
def test_versions_known_to_break_are_refused(name, refused, accepted):
    [needed] = [each for each in map(Requirement, PROJECT["dependencies"]) if each.name == name]
    assert list(needed.specifier.filter(refused + accepted)) == accepted


def test_python_3_15_is_refused_at_once():
    assert list(SpecifierSet(PROJECT["requires-python"]).filter(["3.10", "3.11", "3.14", "3.15"])) == [
        "3.11",
        "3.14",
    ]


def test_doctor_knows_the_newest_tested_torch():
    assert pins("constraints.txt")["torch"].release[:2] == diagnosing._NEWEST_TORCH


def test_binder_has_the_pinned_versions_and_a_cpu_torch():
    pinned, binder = pins("constraints.txt"), pins("binder/requirements.txt")
    assert binder["torch"].local == "cpu"
    assert all(version.public == pinned[name].public for name, version in binder.items())
    assert "--constraint constraints.txt" in (ROOT / "binder/postBuild").read_text()
    python = (ROOT / "binder/runtime.txt").read_text().strip().removeprefix("python-")
    assert python in SpecifierSet(PROJECT["requires-python"])


def test_binder_opens_on_the_first_lesson():
    opened = re.search(r"/lab/tree/lessons/([\w.]+)", (ROOT / "binder/postBuild").read_text())[1]
    assert opened == min((ROOT / "notebooks").glob("*.ipynb")).name


@pytest.mark.skipif(sys.platform == "win32", reason="a shell script")
def test_binder_limits_threads_to_the_containers_cores():
    environment = {**os.environ, "CPU_LIMIT": "0.5", "OMP_NUM_THREADS": ""}
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", "binder/start", "printenv", "OMP_NUM_THREADS"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("1\n", "")
