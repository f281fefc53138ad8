"""The collective ops on one GPU. NCCL refuses two ranks there, so only gloo sums anything."""

import functools

import pytest

from tests.ranks.one_gpu import run_on_one_gpu

pytestmark = pytest.mark.gpu
run_ranks = functools.partial(run_on_one_gpu, "tests.ranks.collective_job")


def test_two_ranks_over_gloo_run_every_tactic_tune_and_restart_compiled(tmp_path):
    first, second = run_ranks("over_gloo", 2, tmp_path)
    assert first == second
    assert first["runs"] == [[[True, 1, 0]] * 2, [[False, 1, 0]] * 2]


def test_every_tactic_is_captured_in_a_cuda_graph_on_nccl(tmp_path):
    assert run_ranks("captured_on_nccl", 1, tmp_path) == [{"backend": "nccl", "samples": 0}]
