import pytest

from tests.browser.jupyterlab import Lab, find_browser, open_browser, serve


@pytest.fixture
def folder(tmp_path):
    """The folder that `lab` serves; put notebooks here."""
    (tmp_path / "notebooks").mkdir()
    return tmp_path / "notebooks"


@pytest.fixture
def lab(folder, tmp_path):
    find_browser()
    with serve(folder, tmp_path) as server, open_browser(server) as page:
        yield Lab(page, server)
