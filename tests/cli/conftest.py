import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from labkit.cli import shipped


@pytest.fixture(autouse=True)
def _private_jupyter(tmp_path, monkeypatch):
    """Keep signatures, kernels and history out of the developer's own Jupyter folders."""
    for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lessons(tmp_path, monkeypatch):
    """Two tiny lessons and a picture, laid out as in an installed wheel."""
    package = tmp_path / "site-packages" / "labkit"
    folder = package / "notebooks"
    (folder / "pictures").mkdir(parents=True)
    (folder / "pictures" / "grid.svg").write_text("<svg/>")
    for name in ("00_tour", "01_next", ".ipynb_checkpoints/00_tour-checkpoint"):
        cells = [new_markdown_cell(f"# {name}"), new_code_cell("import sys\nprint(sys.executable)")]
        path = folder / f"{name}.ipynb"
        path.parent.mkdir(exist_ok=True)
        nbformat.write(new_notebook(cells=cells), path)
    monkeypatch.setattr(shipped, "PACKAGE", package)
    return folder
