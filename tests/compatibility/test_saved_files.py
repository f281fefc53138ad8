"""Files that commit 0f63ceb saved from model.py. Never regenerate them: users have files like these."""

from pathlib import Path

import pytest
import torch

import disttune
from disttune.cache import read_cache, save_entries
from disttune.cli import main
from tests.compatibility import model
from tests.tuner.conftest import fresh_tuner, path, scripted  # noqa: F401

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def cache(scripted, path, tmp_path):  # noqa: F811
    """The saved entries, labelled with this machine's CPU and libraries, since picks hold only where they were made."""
    with disttune.autotune(cache_path=tmp_path / "here.json"):
        model.shift(torch.ones(1))
    (here,) = read_cache(tmp_path / "here.json")
    saved = read_cache(FIXTURES / "cache.json", strict=True)
    save_entries(path, [entry._replace(environment=here.environment) for entry in saved])
    disttune.AutoTuner.get().clear_cache()
    model.launched.clear()
    return path


def call_both_ops():
    model.Model()(torch.ones(3, 2), torch.zeros(2))
    model.shift(torch.ones(3, 2))


def test_the_cache_serves_its_picks(cache):
    with disttune.autotune(False, cache_path=cache):
        call_both_ops()
    assert model.launched == ["fast", (64, 2)]


def test_a_tuning_run_keeps_its_entries(cache):
    before = read_cache(cache)
    with disttune.autotune(cache_path=cache):
        call_both_ops()
    assert read_cache(cache) == before


def test_show_reads_the_evidence(capsys):
    assert main(["show", str(FIXTURES / "cache.json")]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")]
    assert [row.split()[-3:] for row in rows] == [["200.0", "us", "10.00x"]] * 3 + [["200.0", "us", "-"]]


def test_the_exported_program_runs_with_the_cached_pick(cache):
    """Its node names the classes `Slot`, `Output` and `TorchValue` of disttune.integrations.compiler.plan."""
    program = torch.export.load(FIXTURES / "program.pt2").module()
    x, total = torch.ones(3, 2), torch.zeros(2)
    with disttune.autotune(False, cache_path=cache):
        y = program(x, total)
    torch.testing.assert_close((y, total), (2 * x.double() + 1, x.sum(0)))
    assert model.launched == ["fast"]
