import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import disttune
import disttune.ops
from disttune.ops.linear_op import OP_NAME
from tests.launch.jobs import ROOT

EXAMPLE = str(ROOT / "examples" / "model.py")


@pytest.fixture
def run_example(monkeypatch, capsys):
    for name in ("is_available", "is_initialized"):  # an earlier test may have used the GPU
        monkeypatch.setattr(torch.cuda, name, lambda: False)
    monkeypatch.delenv("RANK", raising=False)
    threads = torch.get_num_threads()

    def run_example(*arguments):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *arguments])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return capsys.readouterr().out.splitlines()

    yield run_example
    torch.set_num_threads(threads)


def test_decoding_from_the_kv_cache_matches_one_prefill():
    example = SimpleNamespace(**runpy.run_path(EXAMPLE))
    whole, stepwise = (example.Decoder(example.ON_CPU, 5, F.linear) for _ in range(2))
    stepwise([3, 1, 4])
    stepwise([1])
    assert torch.allclose(stepwise([5]), whole([3, 1, 4, 1, 5]), atol=1e-4)


def test_tuned_it_matches_plain_torch(tuner, run_example):
    with disttune.autotune():
        result, verdict = run_example("--check", "--prompt-tokens", "2")
    assert result.startswith("cpu: read 2 tokens and generated [")
    assert verdict.endswith(": ok")
    assert len(tuner.profiling_cache.get_specific_custom_op(OP_NAME)) == 4 * 2  # shapes, buckets


def test_other_ranks_print_only_their_check(pick, run_example, monkeypatch):
    pick("transposed")
    monkeypatch.setenv("RANK", "3")
    assert run_example() == []
    (line,) = run_example("--check")
    assert line.startswith("rank 3: relative error ")


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_the_check_fails_on_a_wrong_op(run_example, monkeypatch, capsys, factor):
    monkeypatch.setattr(disttune.ops, "linear", lambda x, weight: F.linear(x, weight) * factor)
    with pytest.raises(SystemExit, match="1"):
        run_example("--check")
    assert "MISMATCH" in capsys.readouterr().out
