import shutil

import pytest

from tests.browser.jupyterlab import Lab, find_browser, open_browser, serve


@pytest.fixture(scope="session")
def _root(tmp_path_factory):
    return tmp_path_factory.mktemp("notebooks")


@pytest.fixture(scope="session")
def _server(_root, tmp_path_factory):
    find_browser()
    with serve(_root, tmp_path_factory.mktemp("jupyter")) as server:
        yield server


@pytest.fixture
def folder(_root):
    """The folder that `lab` serves, empty; put notebooks here."""
    for path in _root.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return _root


@pytest.fixture
def lab(_server, folder):
    """A fresh browser, on a server that the tests share."""
    with open_browser(_server) as page:
        yield (lab := Lab(page, _server))
    lab.shut_down_kernels()
