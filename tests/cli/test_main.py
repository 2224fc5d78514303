import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import labkit
from labkit.cli import main

JUPYTER = (
    "IPython ipykernel ipywidgets jupyter_client jupyterlab jupyterlab_widgets nbclient nbconvert nbformat "
    "anywidget traitlets"
)


def labkit_without(packages, *arguments):
    """`python -m labkit` in a process where these packages cannot be imported."""
    script = (
        f"import runpy, sys; sys.path.insert(0, {str(Path(labkit.__file__).parents[1])!r}); "
        f"sys.modules.update(dict.fromkeys({packages.split()})); "
        "runpy.run_module('labkit', run_name='__main__')"
    )
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        ([], 0, "doctor"),
        (["--version"], 0, labkit.__version__),
        (["strat"], 2, "invalid choice"),
        (["start", "--help"], 0, "--copy-only"),
        (["export", "--help"], 0, "--execute"),
        (["doctor", "--fix"], 2, "unrecognized"),
    ],
)
def test_help_and_mistakes(capsys, arguments, status, phrase):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == status and phrase in "".join(capsys.readouterr())


def test_bench_gets_its_arguments_and_gives_the_status(monkeypatch):
    seen = []
    monkeypatch.setitem(
        sys.modules, "labkit.bench.command", SimpleNamespace(main=lambda argv: seen.append(argv) or 3)
    )
    assert main(["bench", "--help", "--version", "encode"]) == 3
    assert seen == [["--help", "--version", "encode"]]


def test_start_without_jupyter_points_to_the_doctor():
    result = labkit_without(JUPYTER, "start")
    assert result.returncode == 1 and "labkit doctor" in result.stderr and "Traceback" not in result.stderr


def test_the_doctor_works_when_nothing_else_does():
    result = labkit_without(f"torch numba numpy matplotlib psutil {JUPYTER}", "doctor")
    assert result.returncode == 1 and result.stderr == ""
    assert "pip install torch" in result.stdout and "pip install numba" in result.stdout
