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
    module.installed, module.removed, module.own_torch = {}, [], "2.13.0"
    python = Path(module.venv_python())

    def fake_run(command, **_):
        failed = any(word in command for word in module.failing)
        if command[2] == "venv" and not failed:
            python.parent.mkdir(parents=True, exist_ok=True)
            python.touch()
        elif "install" in command:
            module.installs.append(command)
            if command[-1] == "torch" and not failed:
                build = command[-2].removeprefix(module.TORCH_INDEX)
                module.installed["torch"] = module.own_torch if build == command[-2] else f"2.13.0+{build}"
        elif "uninstall" in command:
            module.removed += command[5:]
        frozen = "\n".join(f"{name}=={version}" for name, version in module.installed.items()).encode()
        stdout = module.pip_settings if "config" in command else frozen
        return SimpleNamespace(returncode=int(failed or not python.exists()), stdout=stdout)

    def hand_over(arguments, environment):
        module.handed = arguments
        return 0

    module.subprocess = SimpleNamespace(run=fake_run, DEVNULL=None)
    module.sys = SimpleNamespace(platform="linux", executable=sys.executable, exit=sys.exit)
    module.driver_cuda, module.hand_over = lambda: 0, hand_over
    monkeypatch.chdir(tmp_path)
    return module


def targets(run):
    assert all("constraints.txt" in command for command in run.installs)
    return [command[-1] for command in run.installs]


def test_a_linux_laptop_gets_the_cpu_build_of_torch_first(run):
    run.main(["start", "my lessons", "--no-browser"])
    assert targets(run) == ["torch", "."]
    assert [run.TORCH_INDEX + "cpu" in command for command in run.installs] == [True, False]
    assert run.handed == ["labkit", "start", "my lessons", "--no-browser"]


def test_an_upgrade_keeps_to_the_cpu_build(run):
    run.installed = {"torch": "2.12.0+cpu"}
    run.main(["start"])
    assert run.installed == {"torch": "2.13.0+cpu"} and "--force-reinstall" not in run.installs[0]


def test_the_default_index_is_the_fallback(run):
    run.failing = [run.TORCH_INDEX + "cpu"]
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


@pytest.mark.parametrize(
    ("platform", "driver", "present", "torch", "target"),
    [
        ("linux", 13, None, None, ".[cu13]"),
        ("linux", 14, None, None, ".[cu13]"),
        ("linux", 12, None, "2.13.0+cu126", ".[cu12]"),
        ("linux", 12, "2.13.0", "2.13.0+cu126", ".[cu12]"),
        ("linux", 12, "2.13.0+cu129", "2.13.0+cu129", ".[cu12]"),
        ("linux", 13, "2.13.0+cu126", "2.13.0+cu126", ".[cu12]"),
        ("linux", 13, "2.13.0+cpu", "2.13.0+cu130", ".[cu13]"),
        ("linux", 11, None, "2.13.0+cpu", ".[cu13]"),
        ("win32", 13, None, "2.13.0+cu130", ".[cu13]"),
        ("win32", 12, "2.13.0", "2.13.0+cu126", ".[cu12]"),
    ],
)
def test_torch_and_nvidias_compiler_follow_the_driver(run, platform, driver, present, torch, target):
    run.sys.platform, run.driver_cuda = platform, lambda: driver
    run.installed = {"torch": present} if present else {}
    run.main(["start"])
    assert (run.installed.get("torch"), targets(run)[-1]) == (torch, target)


@pytest.mark.parametrize(("given", "target"), [("2.13.0", ".[cu13]"), ("2.13.0+cu126", ".[cu12]")])
def test_the_compiler_follows_the_torch_of_a_users_own_index(run, capsys, given, target):
    run.driver_cuda, run.pip_settings, run.own_torch = lambda: 12, b"global.index-url='mirror'", given
    run.main(["start"])
    assert targets(run) == ["torch", target]
    assert ("cannot use your GPU" in capsys.readouterr().out) == (target == ".[cu13]")


def test_a_cuda_12_driver_is_noticed_and_cuda_13_is_cleared_away(run):
    run.main(["test"])
    run.installed |= {"nvidia-nvjitlink": "13.5.79", "nvidia_nvvm": "13.5.79", "numba-cuda": "0.30.4"}
    run.driver_cuda = lambda: 12
    run.main(["test"])
    assert targets(run) == ["torch", ".[cu13,test]", "torch", ".[cu12,test]"]
    assert run.removed == ["nvidia-nvjitlink", "nvidia-nvvm"]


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


@pytest.mark.parametrize("version", [(3, 10, 0), (3, 15, 0)])
def test_another_python_gets_a_message_at_once(version):
    ast.parse(RUN.read_text(), feature_version=(3, 7))
    script = f"import runpy, sys; sys.version_info = {version}; runpy.run_path({str(RUN)!r})"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("labkit needs Python 3.11 to 3.14")
