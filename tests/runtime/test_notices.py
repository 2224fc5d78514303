import threading

import pytest

from labkit.base.frontend import Frontend
from labkit.runtime import notices


@pytest.mark.parametrize(
    ("frontend", "patience", "stream"),
    [
        (Frontend.SCRIPT, 0, "err"),
        (Frontend.LIVE, 0, "out"),
        (Frontend.BATCH, 0, None),
        (Frontend.SCRIPT, 60, None),
    ],
)
def test_a_long_compile_says_so_once_for_each_kernel(monkeypatch, capsys, frontend, patience, stream):
    monkeypatch.setattr(notices, "current_frontend", lambda: frontend)
    monkeypatch.setattr(notices, "PATIENCE_SECONDS", patience)
    monkeypatch.setattr(notices, "_silent_until", {})
    before = set(threading.enumerate())
    for kernel in "lookup", "scan", "lookup":
        with notices.compiling_notice(kernel):
            for timer in set(threading.enumerate()) - before:
                timer.join(0 if patience else None)
    for name, text in capsys.readouterr()._asdict().items():
        assert text.count("compiling lookup") == text.count("compiling scan") == (name == stream)
    assert set(threading.enumerate()) <= before
