"""A private JupyterLab on the loopback address, and a headless Chromium that can reach nothing else.

with serve(folder, scratch) as server, open_browser(server) as page:
    lab = Lab(page, server)
    lab.open("lesson.ipynb")
    lab.run_all()
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

HOST = "127.0.0.1"
BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
# Generous, because it only matters when something is wrong or the machine is overloaded.
PATIENCE_SECONDS = 120
IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0


def find_browser():
    """The path of Chromium or Chrome. Skips the test without one, unless LABKIT_REQUIRE_BROWSER is 1."""
    path = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
    if path is None:
        give_up = pytest.fail if os.environ.get("LABKIT_REQUIRE_BROWSER") == "1" else pytest.skip
        give_up(f"no browser on PATH; looked for {', '.join(BROWSER_NAMES)}")
    return path


@dataclass(frozen=True)
class Server:
    url: str
    token: str

    def request(self, path, method="GET"):
        headers = {"Authorization": f"token {self.token}"}
        request = urllib.request.Request(self.url + path, method=method, headers=headers)
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(request, timeout=PATIENCE_SECONDS) as response:
            return response.read()


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def _private_environment(scratch):
    """Keep Jupyter away from the user's own configuration, kernels and workspaces."""
    names = "JUPYTER_CONFIG JUPYTER_DATA JUPYTER_RUNTIME JUPYTERLAB_SETTINGS JUPYTERLAB_WORKSPACES"
    folders = {f"{name}_DIR": str(scratch / name.lower()) for name in names.split()}
    settings = Path(folders["JUPYTERLAB_SETTINGS_DIR"], "@jupyterlab")
    for plugin, values in {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        # Every cell stays in the page, on screen or not.
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        file = settings / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    return {**os.environ, **folders, "IPYTHONDIR": str(scratch / "ipython")}


@contextmanager
def serve(folder, scratch):
    """Serve the notebooks in `folder`. Jupyter's own files and its log go in `scratch`."""
    port = free_port()
    server = Server(f"http://{HOST}:{port}/", secrets.token_hex(16))
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", f"--ip={HOST}", f"--port={port}"),
        "--ServerApp.port_retries=0",
        f"--ServerApp.root_dir={folder}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
        *["--allow-root"] * IS_ROOT,
    ]
    environment = {**_private_environment(scratch), "JUPYTER_TOKEN": server.token}
    log = scratch / "jupyterlab.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )
    try:
        wait_until_serving(server, process, log)
        yield server
    finally:
        _shut_down(process)


def wait_until_serving(server, process, log):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        # The log proves that the port is this server's before anything is sent to it.
        if server.url in log.read_text(errors="replace"):
            with suppress(urllib.error.URLError):  # The address is logged just before it listens.
                server.request("api/status")
                return
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text(errors='replace')}")


def _shut_down(process):
    # On POSIX the server stops its kernels on SIGTERM; on Windows they end with their parent.
    process.terminate()
    try:
        process.wait(30)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@contextmanager
def open_browser(server, size=(1280, 1000)):
    """A Playwright page whose requests go to `server` or nowhere. With no server, it opens files only."""
    from playwright.sync_api import sync_playwright

    arguments = [
        "--disable-background-networking",
        "--no-proxy-server",
        f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}",
    ]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_browser(), args=arguments, chromium_sandbox=not IS_ROOT
        )
        try:
            context = browser.new_context(viewport={"width": size[0], "height": size[1]})
            context.set_default_timeout(PATIENCE_SECONDS * 1000)
            allowed = f"(http|ws){re.escape(server.url.removeprefix('http'))}" if server else "file:"
            elsewhere = re.compile(f"^(?!{allowed})")
            context.route(elsewhere, lambda route: route.abort())
            context.route_web_socket(elsewhere, lambda route: route.close())
            yield context.new_page()
        finally:
            browser.close()


class Lab:
    """What a learner does in JupyterLab. Cells are numbered from 0."""

    def __init__(self, page, server):
        self.page, self.server = page, server

    def open(self, notebook):
        self.page.goto(f"{self.server.url}lab/tree/{notebook}?reset&token={self.server.token}")
        self._wait_for_kernel()

    def reload(self):
        self.page.reload()
        self._wait_for_kernel()

    def _wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def command(self, name, **arguments):
        """Run one of JupyterLab's commands, without waiting for what it starts."""
        script = "([name, args]) => { window.jupyterapp.commands.execute(name, args) }"
        self.page.evaluate(script, [name, arguments])

    def run_all(self):
        self.command("notebook:run-all-cells")

    def start_cell(self, index):
        self.page.evaluate(
            "i => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index
        )
        self.command("notebook:run-cell")

    def run_cell(self, index):
        """Run one cell to its end, and return its outputs in the notebook format."""
        script = """async index => {
            const notebook = window.jupyterapp.shell.currentWidget.content;
            notebook.activeCellIndex = index;
            await window.jupyterapp.commands.execute('notebook:run-cell');
            return notebook.widgets[index].model.outputs.toJSON();
        }"""
        return self.page.evaluate(script, index)

    def save(self):
        self.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")

    def restart_kernel(self):
        self.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def shut_down_kernels(self):
        for session in json.loads(self.server.request("api/sessions")):
            self.server.request(f"api/sessions/{session['id']}", "DELETE")

    def use_theme(self, name):
        self.command("apputils:change-theme", theme=name)
        self.page.wait_for_selector(f"body[data-jp-theme-name='{name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def cell(self, index):
        return self.page.locator(".jp-NotebookPanel:visible .jp-Cell").nth(index)

    def picture(self, index):
        return self.cell(index).locator(".jp-OutputArea img:visible")

    def wait_for_status(self, index, text):
        """Wait until the status beside the cell's Run and Stop buttons contains `text`."""
        self.cell(index).locator(".labkit-status", has_text=text).wait_for()

    def click(self, index, button):
        self.cell(index).locator(".jp-OutputArea button", has_text=button).click()

    def drag_slider(self, index, name, fraction):
        """Drag a slider's handle to `fraction` of its track."""
        slider = self.cell(index).locator(".widget-hslider", has_text=name)
        slider.locator(".noUi-target:not([disabled]) .noUi-handle").hover()
        track = slider.locator(".noUi-base").bounding_box()
        self.page.mouse.down()
        self.page.mouse.move(track["x"] + fraction * track["width"], track["y"], steps=4)
        self.page.mouse.up()
