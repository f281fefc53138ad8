"""Whole commands, with nothing compiled."""

import sys
import textwrap

import pytest

from disttune.cache import decode_tactic, read_cache
from tests.cli.job.commands import CACHE
from tests.integrations.overlap.program import BLOCKS, compilations
from tests.launch import jobs

HEADER = "from tests.integrations.overlap.program import *\nset_up()\n"


@pytest.fixture
def tune(driver_variables, tmp_path):
    def tune(body, *options):
        (tmp_path / "job.py").write_text(HEADER + textwrap.dedent(body))
        command = [sys.executable, "-m", "disttune", "tune", *options, "job.py"]
        return jobs.run(command, tmp_path, TRITON_CACHE_DIR=tmp_path / "triton", **driver_variables)

    return tune


def test_two_ranks_compile_each_candidate_once_and_ship_only_the_winner(tune, tmp_path):
    body = """
        import disttune
        disttune.init().barrier()
        print("ran", launch(make_kernel(), *tensors()), "first")
    """
    assert f"ran {BLOCKS[0]} first" in tune(body, "-n", "2", "--kernels", "kernels")
    (entry,) = read_cache(tmp_path / CACHE)
    assert entry.evidence.verified and (block := decode_tactic(entry.tactic)["BLOCK"]) != BLOCKS[0]
    assert [compiled for compiled, _ in compilations(tmp_path / "triton")] == list(BLOCKS)
    (shipped,) = tmp_path.glob("kernels/*/*.ttir")
    assert f"end = {block} " in shipped.read_text()


def test_a_worker_that_is_killed_has_left_no_race_for_later(tune, tmp_path):
    body = """
        import subprocess, sys
        if sys.argv[1:]:
            launch(make_kernel(), *tensors())
            os.kill(os.getpid(), 9)
        assert subprocess.run([sys.executable, __file__, "worker"]).returncode == -9
    """
    tune(body)
    assert len(read_cache(tmp_path / CACHE)) == 1
