import errno
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyterlab.labapp import LabApp
from nbformat.sign import NotebookNotary

from labkit import __version__
from labkit.cli import limits, main, shipped, start


@pytest.fixture
def launches(monkeypatch):
    """What each JupyterLab would have started with."""
    seen = []

    def record(arguments):
        kernel = KernelSpecManager().get_kernel_spec("python3").argv
        seen.append(SimpleNamespace(arguments=arguments, kernel=kernel, environment=dict(os.environ)))

    monkeypatch.setattr(LabApp, "launch_instance", record)
    return seen


def contents(folder):
    paths = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_it_copies_the_lessons_and_opens_the_first(lessons, launches, tmp_path):
    assert main(["start"]) == 0
    copied = contents(tmp_path / "lessons")
    assert sorted(copied) == ["00_tour.ipynb", "01_next.ipynb", "pictures/grid.svg"]
    assert all(content == (lessons / name).read_bytes() for name, content in copied.items())
    assert launches[0].arguments[:2] == [
        f"--ServerApp.root_dir={(tmp_path / 'lessons').resolve()}",
        "--LabApp.default_url=/lab/tree/00_tour.ipynb",
    ]


def test_a_learners_files_are_kept_and_only_edits_are_reported(lessons, launches, tmp_path, capsys):
    main(["start", "mine", "--copy-only"])
    folder = tmp_path / "mine"
    only_run, edited = (nbformat.read(folder / name, 4) for name in ("00_tour.ipynb", "01_next.ipynb"))
    only_run.cells[1].execution_count = 7
    edited.cells[1].source = "my_answer = 42"
    nbformat.write(only_run, folder / "00_tour.ipynb")
    nbformat.write(edited, folder / "01_next.ipynb")
    before = contents(folder)
    (folder / "pictures" / "grid.svg").unlink()
    capsys.readouterr()

    assert main(["start", "mine", "--copy-only"]) == 0
    said = capsys.readouterr().out
    assert contents(folder) == before and launches == []
    assert "(1 new)" in said and "Kept your 01_next.ipynb" in said and "For a fresh copy" in said
    assert "00_tour" not in said


@pytest.mark.parametrize(
    "older", [{"01_next.ipynb": "my answers"}, {shipped.RELEASE_FILE: "0.0.1", "notes.md": "mine"}]
)
def test_an_upgrade_leaves_the_old_lessons_and_opens_the_current(lessons, launches, tmp_path, capsys, older):
    folder, current = tmp_path / "lessons", f"lessons-{__version__}"
    folder.mkdir()
    for name, text in older.items():
        (folder / name).write_text(text)
    for _ in range(2):
        assert main(["start"]) == 0
        assert {path.name for path in folder.iterdir()} == {*older, current, start.UPGRADE_NOTE_NAME}
        assert {name: (folder / name).read_text() for name in older} == older
        assert (
            contents(folder / current).items() <= contents(lessons).items()
            and len(contents(folder / current)) == 3
        )
        assert launches.pop().arguments[1] == f"--LabApp.default_url=/lab/tree/{current}/00_tour.ipynb"
        assert f"The current lessons are in {folder.resolve() / current}" in capsys.readouterr().out


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00", b"[1]", b'{"cells": [{}]}'])
def test_a_damaged_notebook_is_kept_too(lessons, tmp_path, content):
    (tmp_path / "00_tour.ipynb").write_bytes(content)
    assert shipped.copy_lessons(tmp_path).different == [Path("00_tour.ipynb")]
    assert (tmp_path / "00_tour.ipynb").read_bytes() == content


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_nothing_is_written_through_a_dangling_link(lessons, tmp_path):
    (tmp_path / "00_tour.ipynb").symlink_to(tmp_path / "elsewhere")
    assert Path("00_tour.ipynb") not in shipped.copy_lessons(tmp_path).new
    assert not (tmp_path / "elsewhere").exists()


def test_a_failed_write_leaves_no_half_lesson(tmp_path):
    with pytest.raises(TypeError):
        shipped.create(tmp_path / "lesson.ipynb", "text where bytes belong")
    assert not (tmp_path / "lesson.ipynb").exists()


def test_only_fresh_copies_are_trusted(lessons, tmp_path):
    (tmp_path / shipped.RELEASE_FILE).write_text(__version__)
    theirs = nbformat.read(lessons / "01_next.ipynb", 4)
    theirs.cells[1].source = "from_a_stranger()"
    nbformat.write(theirs, tmp_path / "01_next.ipynb")
    main(["start", ".", "--copy-only"])
    notary = NotebookNotary()
    assert notary.check_signature(nbformat.read(tmp_path / "00_tour.ipynb", 4))
    assert not notary.check_signature(nbformat.read(tmp_path / "01_next.ipynb", 4))
    notary.store.close()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["notes.txt"], "notes.txt is a file"),
        (["notes.txt/below"], "cannot write to"),
        (["my", "lessons"], "DIR must be one folder"),
        (["--notebook-dir=other"], "Name the folder as DIR"),
        (["--ServerApp.root_dir", "other"], "Name the folder as DIR"),
    ],
)
def test_a_bad_folder_gets_one_clear_message(lessons, launches, tmp_path, capsys, arguments, complaint):
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["start", *arguments]) == 1
    assert complaint in capsys.readouterr().err
    assert launches == [] and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_read_only_folder_gets_one_clear_message(lessons, monkeypatch, capsys):
    def refuse(**_):  # Permission bits would not stop root.
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(shipped.tempfile, "TemporaryFile", refuse)
    assert main(["start", "locked"]) == 1
    assert "locked: Permission denied. Name another folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "folder", "options"),
    [
        (["a b", "--port", "8890", "--no-browser"], "a b", ["--port", "8890", "--no-browser"]),
        (["--no-browser", "class"], "class", ["--no-browser"]),
        (["--port", "8890"], "lessons", ["--port", "8890"]),
        (["--port=8890", "class"], "class", ["--port=8890"]),
    ],
)
def test_options_go_to_jupyterlab(lessons, launches, tmp_path, arguments, folder, options):
    main(["start", *arguments])
    assert (tmp_path / folder / "00_tour.ipynb").is_file()
    assert launches[0].arguments[-len(options) :] == options


def test_no_option_is_given_twice(lessons, launches):
    options = ["--LabApp.default_url=/lab", "--allow-root"]
    main(["start", *options])
    assert launches[0].arguments[1:] == options


def test_the_kernel_is_this_interpreter_whatever_is_registered(lessons, launches, tmp_path, monkeypatch):
    other = tmp_path / "other" / "kernels" / "python3"
    other.mkdir(parents=True)
    (other / "kernel.json").write_text(json.dumps({"argv": ["another-python"], "display_name": "other"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "other"))
    main(["start"])
    assert launches[0].kernel[0] == sys.executable
    assert KernelSpecManager().get_kernel_spec("python3").argv == ["another-python"]


@pytest.mark.parametrize(
    ("usable", "physical", "own", "expected"),
    [(1, 32, None, "1"), (2, None, None, "2"), (16, 8, None, None), (1, 32, "4", "4")],
)
def test_threads_follow_the_cpu_limit(lessons, launches, monkeypatch, usable, physical, own, expected):
    monkeypatch.setattr(limits.machine, "usable_cores", lambda: usable)
    monkeypatch.setattr(limits.psutil, "cpu_count", lambda logical: physical)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if own:
        monkeypatch.setenv("OMP_NUM_THREADS", own)
    main(["start"])
    assert launches[0].environment.get("OMP_NUM_THREADS") == expected


def test_a_checkout_serves_its_own_notebooks_not_a_stale_copy(lessons):
    root = lessons.parents[1]
    (root / "kernels" / "labkit_kernels").mkdir(parents=True)
    (root / "notebooks").mkdir()
    (root / "notebooks" / "00_new.ipynb").write_text("{}")
    assert list(shipped.shipped_files()) == [Path("00_new.ipynb")]
