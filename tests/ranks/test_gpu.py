"""Ranks on one GPU. NCCL itself refuses two of them, so only gloo carries a collective op between two."""

import functools

import pytest

from disttune.cache import read_cache
from tests.ranks.one_gpu import run_on_one_gpu

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
run_ranks = functools.partial(run_on_one_gpu, "tests.ranks.gpu_job")


def check_pick(result, ranks):
    assert (result["tactic"], result["ranks"], result["verified"]) == (5, ranks, True)
    assert result["device"].startswith(DEVICE)


def test_torch_dist_on_an_nccl_group_of_one(tmp_path):
    (result,) = run_ranks("on_nccl_group", 1, tmp_path)
    check_pick(result, [0])
    assert result["maximum"] == [3.0]


def test_init_with_nccl_joins_two_ranks_that_share_a_gpu(tmp_path):
    for result in run_ranks("through_init", 2, tmp_path):
        check_pick(result, [0, 1])
        assert result["gathered"] == [0, 1]


def test_two_ranks_over_gloo_tune_a_dealt_op_and_a_collective_one(tmp_path):
    first, second = run_ranks("over_gloo", 2, tmp_path)
    for result in (*first.values(), *second.values()):
        check_pick(result, [0, 1])
    assert first["local"]["launches"].keys() != second["local"]["launches"].keys()
    assert first["reduce"]["launches"] == second["reduce"]["launches"]
    assert [entry.key.op for entry in read_cache(tmp_path / "cache.json")] == ["local", "reduce"]
