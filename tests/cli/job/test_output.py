"""The closing table."""

import io
import sys

import pytest

import disttune
from disttune.cache import Evidence
from disttune.cli.job.summary import print_summary
from disttune.session.summary import RunSummary
from tests.cli.job.ops import pick

ODD = "[/bold] :smile: \x1b[2J\x9b\r"
SHOWN = "[/bold] :smile: \\x1b[2J\\x9b\\r"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def entry():
    tuner = disttune.AutoTuner.get()
    with disttune.autotune():
        pick(ODD)
    (entry,) = [entry for entry in tuner.state.table.all() if entry.key.op == ODD]
    tuner.clear_cache()
    tuner.reset_statistics()
    return entry._replace(evidence=Evidence(entry.evidence.data | {"time_us": 50.0, "default_us": 125.0}))


def summary(entry, *, tuned=True):
    summary = RunSummary(tuning_s=1.25)
    summary.note(entry, tuned=tuned)
    print_summary(summary, "[red]c.json", 2)


def test_the_table_shows_names_as_text(entry, capsys):
    summary(entry)
    *table, closing = capsys.readouterr().out.strip().splitlines()
    edge = len(heading := f"{SHOWN} for 2 float32")
    title, row = "op, bucket and pick".ljust(edge), "  'fast'".ljust(edge)
    assert table == [f"{title}     time   gain", heading, f"{row}  50.0 us  2.50x", ""]
    assert closing == "Tuned 1 bucket on 2 ranks in 1.2 s. Saved to [red]c.json."


def test_odd_evidence_from_a_file_is_left_out(entry, capsys):
    evidence = {"time_us": "soon", "default_us": 0, "failures": [3, {"kind": "VerificationError"}, {}]}
    summary(entry._replace(evidence=Evidence(evidence), complete=False), tuned=False)
    *_, row, _, closing = capsys.readouterr().out.splitlines()
    assert " ".join(row.split()).endswith("'fast' cached, unfinished, unverified, 1 rejected, 1 failed - -")
    assert closing == "Nothing was timed: 1 bucket came from [red]c.json."


def test_the_table_on_an_ascii_stream(entry, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    summary(entry._replace(key=entry.key._replace(op="naïve")))
    assert rb"na\xefve" in stream.buffer.getvalue()


def test_the_table_is_plain_when_only_stdout_is_a_terminal(entry, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    summary(entry)
    assert SHOWN in terminal.getvalue() and "\x1b" not in terminal.getvalue()
