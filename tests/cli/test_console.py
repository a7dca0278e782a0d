import io
import sys
import time

import pytest
from veduta.cli import console


@pytest.mark.parametrize("is_terminal", [False, True])
def test_show_progress_displays_only_slow_tasks(monkeypatch, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    for name in ("BAR_DELAY_SECONDS", "LOG_DELAY_SECONDS"):
        monkeypatch.setattr(console, name, 0.2)
    with console.show_progress("Quick", 1) as advance:
        advance(1)
    with console.show_progress("[slow]", 4000) as advance:
        advance(1000)
        for _ in range(500):
            time.sleep(0 if "left" in stderr.getvalue() else 0.02)
    output = stderr.getvalue()
    assert all(text in output for text in ("[slow]", "1,000/4,000", "left"))
    assert "Quick" not in output
    assert ("\x1b" in output) == is_terminal
