"""`.ci/gpu`, with small programs in place of its parts."""

import json
import os
import sys
import zipfile

import pytest

from labkit.bench.results import load_run
from tests.on_a_gpu import command, parts
from tests.on_a_gpu.parts import Part


def python(code):
    return [sys.executable, "-S", "-c", code]


@pytest.fixture
def run(tmp_path, capsys):
    def run(*chosen, minutes=1):
        path = tmp_path / "results.json"
        status = command.run_parts(command.Run(path, minutes), chosen, dict(os.environ), [])
        return status, json.loads(path.read_bytes())["parts"], capsys.readouterr().out

    return run


def test_each_ending_is_told_apart(run):
    fine, fault = python(""), python(f"raise SystemExit({parts.FAULT_FOUND})")
    status, results, said = run(
        Part("sanitizer:absent", fine, trial=["no-such-sanitizer"]),
        Part("sanitizer:refuses", fault, trial=fault),
        Part("sanitizer:finds", fault, trial=fine),
        Part("sanitizer:crashes", python("1 / 0"), trial=fine),
        Part("lesson:scan", python("import nibabel")),
        Part("lesson:broken", python("import bytecode")),
        Part("tests:fine", fine),
    )
    outcomes = {name.partition(":")[2]: entry["outcome"] for name, entry in results.items()}
    assert outcomes == {
        **dict.fromkeys(["absent", "refuses", "scan"], "skipped"),
        **dict.fromkeys(["finds", "crashes", "broken"], "FAILED"),
        "fine": "passed",
    }
    assert status == 1 and said.count("found a fault") == 1 and said.count("cannot start") == 2
    assert "ZeroDivisionError" in said and "ZeroDivisionError" in results["sanitizer:crashes"]["output"]


def test_nothing_follows_a_failed_doctor(run):
    status, results, _ = run(Part("doctor", python("1 / 0")), Part("tests:fine", python("")))
    assert (status, list(results)) == (1, ["doctor"])


def test_it_ends_on_time_and_says_how_to_go_on(run):
    slow = python("import time; time.sleep(600)")
    status, _, said = run(Part("lesson:slow", slow), Part("bench:late", slow), minutes=0.005)
    assert status == 3 and said.endswith("bash .ci/gpu lesson:slow bench:late\n")


def test_the_results_file_is_also_one_saved_benchmark(run, tmp_path):
    saved = parts.ROOT / "tests/release/bench-576c4c8.json"
    bench = python(f"import shutil, sys; shutil.copy({str(saved)!r}, sys.argv[-1])")
    assert run(Part("bench:a", bench), Part("bench:b", bench))[0] == 0
    assert load_run(tmp_path / "results.json")["contests"] == 2 * load_run(saved)["contests"]
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


def test_wheels_that_came_along_are_imported(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried/__init__.py", "print('here')")
    monkeypatch.setattr(command, "WHEELS", tmp_path)
    environment = command.environment_with_wheels(str(tmp_path / "packages"))
    assert parts.execute(python("import carried"), environment, lambda: 60) == (0, "here\n")


def test_every_notebook_is_a_part_with_a_name_of_its_own():
    names = [part.name for part in parts.all_parts(["ragged"])]
    assert len(set(names)) == len(names) and {"tests:runtime:gpu", "lesson:04", "bench:ragged"} < {*names}
    assert sum(name.startswith("lesson:") for name in names) == len([*parts.ROOT.glob("notebooks/*.ipynb")])
