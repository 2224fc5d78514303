"""run.py's decisions, with every pip and venv command recorded instead of run."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

RUN = Path(__file__).parents[2] / "run.py"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """run.py in an empty checkout, on Linux with no NVIDIA driver and no pip settings."""
    spec = importlib.util.spec_from_file_location("run", RUN)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).write_text(name)
    module.ROOT, module.installs, module.failing, module.pip_settings = tmp_path, [], [], b""
    python = Path(module.venv_python())

    def fake_run(command, **_):
        failed = any(word in command for word in module.failing)
        if command[2] == "venv" and not failed:
            python.parent.mkdir(parents=True, exist_ok=True)
            python.touch()
        elif "install" in command:
            module.installs.append(command)
        return SimpleNamespace(returncode=int(failed or not python.exists()), stdout=module.pip_settings)

    def hand_over(arguments, environment):
        module.handed = arguments
        return 0

    module.subprocess = SimpleNamespace(run=fake_run, DEVNULL=None)
    module.sys = SimpleNamespace(platform="linux", executable=sys.executable, exit=sys.exit)
    module.has_nvidia_driver, module.hand_over = lambda: False, hand_over
    monkeypatch.chdir(tmp_path)
    return module


def targets(run):
    assert all("constraints.txt" in command for command in run.installs)
    return [command[-1] for command in run.installs]


def test_a_linux_laptop_gets_the_cpu_build_of_torch_first(run):
    run.main(["start", "my lessons", "--no-browser"])
    assert targets(run) == ["torch", "."]
    assert [run.CPU_INDEX in command for command in run.installs] == [True, False]
    assert run.handed == ["labkit", "start", "my lessons", "--no-browser"]


def test_the_default_index_is_the_fallback(run):
    run.failing = [run.CPU_INDEX]
    assert run.main(["start"]) == 0 and targets(run) == ["torch", "."]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (b"global.index-url='mirror'", ["."]),
        (b"global.cert='x'\n:env:.extra-index-url='mirror'", ["."]),
        (b":env:.find-links='wheels'", ["."]),
        (b"global.cert='index-url='", ["torch", "."]),
    ],
)
def test_a_users_own_index_is_respected(run, setting, expected):
    run.pip_settings = setting
    run.main(["start"])
    assert targets(run) == expected


def test_a_gpu_machine_gets_the_default_torch_and_nvidias_compiler(run):
    run.has_nvidia_driver = lambda: True
    run.main(["start"])
    assert targets(run) == [".[cu13]"]


def test_it_installs_again_only_for_a_reason(run):
    run.sys.platform = "darwin"
    for command in ("start", "start", "test", "start", "test"):
        run.main([command])
    assert targets(run) == [".", ".[cu13,test]"]
    for name in ("pyproject.toml", "constraints.txt"):
        (run.ROOT / name).write_text("changed")
        run.main(["start"])
        run.main(["start"])
    assert len(run.installs) == 4


def test_a_broken_off_install_is_resumed(run):
    run.sys.platform = "darwin"
    run.main(["start"])
    run.failing = ["--editable"]
    with pytest.raises(SystemExit, match="installation failed"):
        run.main(["test"])
    run.failing = []
    run.main(["start"])
    assert targets(run) == [".", ".[cu13,test]", "."]


def test_a_python_without_venv_gets_the_fix(run):
    run.failing = ["venv"]
    with pytest.raises(SystemExit, match="python3-venv"):
        run.main(["start"])


def test_notebooks_are_checked_strictly_unless_quick(run):
    run.main(["test", "-k", "encode"])
    assert "--nbval" in run.handed and run.handed[-2:] == ["-k", "encode"] and "not slow" not in run.handed
    run.main(["test", "--quick"])
    assert "not slow" in run.handed and not {"--nbval", "--quick"} & set(run.handed)


@pytest.mark.parametrize(("arguments", "status"), [([], 0), (["--help"], 0), (["strat"], 2)])
def test_help_installs_nothing(run, capsys, arguments, status):
    assert run.main(arguments) == status
    assert "run.py start" in capsys.readouterr().out and run.installs == []


def test_an_old_python_gets_a_message():
    ast.parse(RUN.read_text(), feature_version=(3, 7))
    script = f"import runpy, sys; sys.version_info = (3, 10, 0); runpy.run_path({str(RUN)!r})"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("labkit needs Python 3.11 or newer")
