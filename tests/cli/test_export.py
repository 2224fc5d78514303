import re
import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from labkit.cli import main, shipped
from labkit.cli.slides import slides_html
from labkit.lessons import exercise
from labkit.lessons.solving import stub_cells


def add_cell(path, cell):
    notebook = nbformat.read(path, 4)
    notebook.cells.append(cell)
    nbformat.write(notebook, path)


def test_slides_link_to_slides_and_embed_all_that_they_show(lessons):
    text = (
        "[next](01_next.ipynb#Part) [manual](../docs/ops.md) ![grid](pictures/grid.svg) $r^{-6}$ $\\nonsense$"
    )
    add_cell(lessons / "00_tour.ipynb", new_markdown_cell(text))
    printed = new_output("stream", text="\x1b[31m<b>")
    add_cell(lessons / "00_tour.ipynb", new_code_cell("1", outputs=[printed]))
    slides = slides_html(lessons / "00_tour.ipynb")
    assert re.findall(r'(?:href|src)="(?!data:)(.*?)"', slides) == ["01_next.slides.html"]
    for part in (
        "manual",
        "data:image/svg+xml",
        'alt="r^{-6}"',
        "<code>\\nonsense</code>",
        "<pre>&lt;b&gt;</pre>",
    ):
        assert part in slides


def test_an_export_replaces_only_what_it_wrote(lessons, tmp_path, capsys):
    out = tmp_path / "export"
    (out / "slides").mkdir(parents=True)
    (out / "slides" / "00_tour.slides.html").write_text("made by hand")
    assert main(["export"]) == 0
    (out / "solved" / "00_tour.ipynb").write_text("edited since")
    for lesson in lessons.glob("*.ipynb"):
        add_cell(lesson, new_markdown_cell("## Added later"))
    capsys.readouterr()

    assert main(["export"]) == 0
    said = capsys.readouterr().out
    assert (out / "slides" / "00_tour.slides.html").read_text() == "made by hand"
    assert (out / "solved" / "00_tour.ipynb").read_text() == "edited since"
    assert "Added later" in (out / "solved" / "01_next.ipynb").read_text()
    assert "Added later" in (out / "slides" / "01_next.slides.html").read_text(encoding="utf-8")
    assert (out / "solved" / "pictures" / "grid.svg").is_file()
    assert said.count("Kept ") == 2

    (lessons / "01_next.ipynb").unlink()
    assert main(["export"]) == 0
    assert capsys.readouterr().out.count("no longer part of the course") == 2


@pytest.mark.slow
def test_execute_fills_in_outputs_that_last_and_names_a_lesson_that_fails(lessons, tmp_path, capsys):
    add_cell(lessons / "01_next.ipynb", new_code_cell("1 / 0"))
    assert main(["export", "out", "--execute"]) == 1
    tour = nbformat.read(tmp_path / "out" / "solved" / "00_tour.ipynb", 4)
    assert tour.cells[1].outputs[0].text.strip() == sys.executable
    complaint = capsys.readouterr().err
    assert "01_next.ipynb failed" in complaint and "ZeroDivisionError" in complaint
    assert not (tmp_path / "out" / "solved" / "01_next.ipynb").exists()

    for changed in (False, True):
        assert main(["export", "out"]) == 0
        assert nbformat.read(tmp_path / "out" / "solved" / "00_tour.ipynb", 4) == tour
        assert ("--execute renews it" in capsys.readouterr().out) == changed
        add_cell(lessons / "00_tour.ipynb", new_markdown_cell("Added later"))


@pytest.mark.slow
def test_the_real_lessons_export_with_solutions_and_pictures(tmp_path):
    assert main(["export", "out"]) == 0
    exercises = pictures = 0
    for path in shipped.lessons_folder().glob("*.ipynb"):
        for name, cell in stub_cells(nbformat.read(tmp_path / "out" / "solved" / path.name, 4)):
            assert cell.source == exercise(name).task.solution_source
            exercises += 1
        slides = (tmp_path / "out" / "slides" / f"{path.stem}.slides.html").read_text(encoding="utf-8")
        for cell in nbformat.read(path, 4).cells:
            for output in cell.get("outputs", ()):
                if png := output.get("data", {}).get("image/png"):
                    assert png.strip()[-60:] in slides
                    pictures += 1
    assert exercises and pictures
