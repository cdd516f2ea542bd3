"""Progress in a job log and on a terminal."""

import sys
import time

from megatron_ext.cli import progress
from support.command import run

GB = 10**9


def test_short_work_shows_nothing_and_imports_no_meter():
    code = "import sys; sys.modules['rich.progress'] = None; from megatron_ext.cli import progress\n"
    code += "with progress.shown('writing') as report: report(1, 2); report(2, 2)"
    assert run(sys.executable, "-c", code).stderr == ""


def test_a_log_gets_the_rate_of_this_run_alone(monkeypatch, capsys):
    seconds = 0
    monkeypatch.setattr(time, "monotonic", lambda: seconds)
    monkeypatch.setattr("rich.console.monotonic", lambda: seconds)
    with progress.shown("writing") as report:
        for tenths in range(151):
            seconds = tenths / 10
            report(85 * GB + tenths * GB // 10, 100 * GB)  # an earlier run wrote the first 85 GB
    first, second, last = capsys.readouterr().err.splitlines()
    assert first.startswith("writing:  87%  87.0 GB of 100.0 GB, 1.0 GB/s, 0:00:1")
    assert second.startswith("writing:  97%  97.0 GB of 100.0 GB, 1.0 GB/s, 0:00:0")
    assert last == "writing: 100%  100.0 GB of 100.0 GB, 1.0 GB/s, 0:00:00 left"


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with progress.shown("writing") as report:
        report(GB, 4 * GB)
    assert "25%  1.0 GB of 4.0 GB" in capsys.readouterr().err
