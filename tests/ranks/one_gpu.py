"""Starts a job whose ranks share one GPU, and reads what each reports."""

import json
import os
import sys

from tests.launch.jobs import ROOT, free_port, run_together


def run_on_one_gpu(module, scenario, size, folder):
    script = [sys.executable, "-m", module, scenario, str(folder), "cuda"]
    run_together(
        [["env", f"RANK={rank}", f"LOCAL_RANK={rank}", *script] for rank in range(size)],
        ROOT,
        WORLD_SIZE=size,
        MASTER_PORT=free_port(),
        NCCL_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(size)]
