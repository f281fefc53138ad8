"""The collective ops on one GPU. NCCL refuses two ranks there, so only gloo sums anything."""

import json
import os
import sys

import pytest

from tests.launch.jobs import ROOT, free_port, run_together

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def run_ranks(scenario, size, folder):
    script = [sys.executable, "-m", "tests.ranks.collective_job", scenario, str(folder), DEVICE]
    run_together(
        [["env", f"RANK={rank}", f"LOCAL_RANK={rank}", *script] for rank in range(size)],
        ROOT,
        WORLD_SIZE=size,
        MASTER_PORT=free_port(),
        NCCL_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]


def test_two_ranks_over_gloo_run_every_tactic_tune_and_restart_compiled(tmp_path):
    first, second = run_ranks("over_gloo", 2, tmp_path)
    assert first == second
    assert first["runs"] == [[[True, 1, 0]] * 2, [[False, 1, 0]] * 2]


def test_every_tactic_is_captured_in_a_cuda_graph_on_nccl(tmp_path):
    assert run_ranks("captured_on_nccl", 1, tmp_path) == [{"backend": "nccl", "samples": 0}]
