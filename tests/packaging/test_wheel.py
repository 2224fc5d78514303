"""The wheel, built and installed away from the checkout."""

import json
import os
import secrets
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.browser.jupyterlab import HOST, PATIENCE_SECONDS, Server, free_port, wait_until_serving

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_the_two_packages_and_the_lessons(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"labkit", "labkit_kernels"}
    lessons = {f"labkit/notebooks/{path.name}" for path in (ROOT / "notebooks").glob("*.ipynb")}
    assert lessons and {name for name in names if name.endswith(".ipynb")} == lessons
    sources = {path.relative_to(ROOT).as_posix() for path in (ROOT / "labkit").rglob("*.py")}
    assert sources | {"labkit/py.typed", "labkit_kernels/encode.py"} <= names


def test_the_installed_wheel_serves_the_tour(wheel, tmp_path):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--no-compile", "--target", site, wheel], check=True)
    # A mark on the installed copy shows that the checkout is not what gets served.
    tour = site / "labkit" / "notebooks" / "00_tour.ipynb"
    notebook = json.loads(tour.read_bytes())
    notebook["metadata"]["from_the_wheel"] = True
    tour.write_text(json.dumps(notebook))

    # jsonschema would spend seconds on building a parser with this optional package.
    (site / "rfc3987_syntax.py").write_text("raise ImportError")

    port = free_port()
    server = Server(f"http://{HOST}:{port}/", secrets.token_hex(16))
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "DATA", "RUNTIME")}
    environment = {**os.environ, **private, "PYTHONPATH": str(site), "JUPYTER_TOKEN": server.token}
    command = [
        *(next(site.glob("bin/labkit*")), "start", "class", "--no-browser", "--ip", HOST, f"--port={port}"),
        *("--ServerApp.port_retries=0", "--LabApp.extension_manager=readonly"),
    ]
    log = tmp_path / "log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        wait_until_serving(server, process, log)
        assert f"{server.url}lab/tree/00_tour.ipynb" in log.read_text(errors="replace")
        assert b"jupyter-config-data" in server.request("lab/tree/00_tour.ipynb")
        served = json.loads(server.request("api/contents/00_tour.ipynb"))["content"]
        kernels = json.loads(server.request("api/kernelspecs"))["kernelspecs"]
    finally:
        process.terminate()
        process.wait(PATIENCE_SECONDS)

    code_cells = [cell for cell in served["cells"] if cell["cell_type"] == "code"]
    assert served["metadata"]["from_the_wheel"] and (tmp_path / "class" / "00_tour.ipynb").is_file()
    assert any("image/png" in output.get("data", {}) for cell in code_cells for output in cell["outputs"])
    assert all(cell["metadata"]["trusted"] for cell in code_cells)
    kernel = kernels[served["metadata"]["kernelspec"]["name"]]["spec"]["argv"][0]
    assert Path(kernel).parent == Path(sys.executable).parent
