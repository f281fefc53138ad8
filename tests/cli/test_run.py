"""`disttune run`"""

import sys
from pathlib import Path

from disttune import autotune
from tests.cli.commands import CACHE, messages, write_script
from tests.launch import jobs
from tests.tuner.conftest import fresh_tuner, scripted  # noqa: F401
from tests.tuner.scripted import Scripted, pick

RUN = [Path(sys.executable).with_name("disttune"), "run"]


def test_a_missing_cache_is_named_before_the_script_starts(tmp_path):
    output = jobs.run([*RUN, write_script(tmp_path, "print('started')")], tmp_path, status=1)
    assert output == f"disttune: {CACHE}: no such cache file. Make one with disttune tune\n"


def test_all_ranks_get_the_picks_and_a_strict_miss_on_one_ends_the_job(tmp_path, scripted):  # noqa: F811
    with autotune(cache_path=tmp_path / CACHE):
        pick(Scripted())
    before = (tmp_path / CACHE).read_bytes()
    body = """
        from tests.tuner.scripted import Scripted, pick
        runner, comm = Scripted(), disttune.init()
        assert comm.allgather((pick(runner), runner.launches)) == [("fast", [])] * 2
        if comm.rank == 1:
            pick(runner, op="new")
        time.sleep(100)
    """
    mpirun = [Path(sys.executable).with_name("mpirun"), "-n", "2"]
    output = jobs.run([*mpirun, *RUN, "--strict", write_script(tmp_path, body)], tmp_path, status=1)
    assert (
        messages(output) == ["job.py failed on rank 1:", "job.py had 1 miss:"] and "no tuned tactic for 'new'" in output
    )
    assert (tmp_path / CACHE).read_bytes() == before
