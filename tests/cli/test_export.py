import sys

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from labkit.cli import main, shipped
from labkit.cli.slides import cut_into_slides
from labkit.lessons import exercise
from labkit.lessons.solving import stub_cells


def add_cell(path, cell):
    notebook = nbformat.read(path, 4)
    notebook.cells.append(cell)
    nbformat.write(notebook, path)


def test_slides_are_cut_at_headings_outside_code_blocks():
    cells = [
        new_markdown_cell("# Title\nIntro\n## One\n```python\n## a comment\n```\n### Detail\n## Two\nText"),
        new_code_cell("## also a comment"),
        new_markdown_cell("Next step"),
        new_code_cell("1"),
    ]
    deck = cut_into_slides(new_notebook(cells=cells))
    nbformat.validate(deck)
    assert [(cell.source.splitlines()[0], cell.metadata.slideshow["slide_type"]) for cell in deck.cells] == [
        ("# Title", "slide"),
        ("## One", "slide"),
        ("## Two", "slide"),
        ("## also a comment", "-"),
        ("Next step", "subslide"),
        ("1", "-"),
    ]
    assert "".join(cell.source for cell in deck.cells) == "".join(cell.source for cell in cells)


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
    assert said.count("Kept ") == 2 and "from the internet" in said


@pytest.mark.slow
def test_execute_fills_in_outputs_and_names_a_lesson_that_fails(lessons, tmp_path, capsys):
    add_cell(lessons / "01_next.ipynb", new_code_cell("1 / 0"))
    assert main(["export", "out", "--execute"]) == 1
    tour = nbformat.read(tmp_path / "out" / "solved" / "00_tour.ipynb", 4)
    assert tour.cells[1].outputs[0].text.strip() == sys.executable
    complaint = capsys.readouterr().err
    assert "01_next.ipynb failed" in complaint and "ZeroDivisionError" in complaint
    assert not (tmp_path / "out" / "solved" / "01_next.ipynb").exists()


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
