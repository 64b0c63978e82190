import itertools

from rangetriton.cli import terminal
from rangetriton.cli.terminal import Terminal


def test_text_is_neither_markup_nor_an_escape_sequence(capsys):
    Terminal().say("[/bold] :cat: café \x1b[2J")
    assert capsys.readouterr().out == "[/bold] :cat: café \\x1b[2J\n"


def test_a_log_gets_plain_lines_with_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LOG_LINES", -1)
    monkeypatch.setattr("rich.console.monotonic", itertools.count().__next__)
    with Terminal().progress("Injecting [faults]") as advance:
        for done in (0, 1000, 2000):
            advance("trials", done, 9000)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Injecting [faults] ..."
    assert lines[-1].startswith("  2,000 of 9,000 trials, 0:00:")
    assert lines[-1].endswith(" left")
