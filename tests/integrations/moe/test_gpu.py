"""Both engines' real kernels on a GPU: their results, a short tuning, and every step of the benchmark."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integrations.moe import package
from tests.launch.jobs import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not package.is_found(), reason="needs the engines' files")]

MODULE = "tests.integrations.moe"
SHORT = ["--through", f"{MODULE}.stand_ins", "--tokens", "1,512", "--max-trials", "16", "--sample", "2", "--brief"]
STEPS = {
    "vllm's results": (["-m", f"{MODULE}.agrees", "vllm"], "1500 tokens: error"),
    "sglang's results": (["-m", f"{MODULE}.agrees", "sglang"], "1500 tokens: error"),
    "vllm's table": (["benchmarks/moe_tables.py", "qwen3", "--engine", "vllm", "--tp", "4", *SHORT], "SCALED"),
    "sglang's table": (["benchmarks/moe_tables.py", "deepseek", "--engine", "sglang", "--tp", "8", *SHORT], "SCALED"),
}


def test_both_engines_at_once():
    """They share the GPU, so their times mean nothing."""
    env = os.environ | {"PYTHONPATH": package.python_path(), "MOE_TRACEBACKS": "1", "PYTHONUNBUFFERED": "1"}
    env.pop("TRITON_INTERPRET", None)

    def fault_of(name):
        arguments, last_words = STEPS[name]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(["timeout", "200", sys.executable, *arguments], cwd=ROOT, env=env, text=True, **streams)
        shown = re.sub(r"^disttune: .* buckets, .*;.*\n(  .*\n)*", "", done.stdout, flags=re.M)
        print(f"==== {name}: status {done.returncode}\n{shown}", flush=True)
        is_doubtful = any(word in done.stdout for word in ("unverified", "rejected"))
        return name if done.returncode or is_doubtful or last_words not in done.stdout else None

    with ThreadPoolExecutor(len(STEPS)) as pool:
        assert not list(filter(None, pool.map(fault_of, STEPS)))
