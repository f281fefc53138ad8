"""Workers that form a process group, but never call `init`. What works under plain Python must still work."""

import sys
import textwrap

import pytest

from disttune.cache import read_cache
from tests.cli.files.caches import saved, timed
from tests.cli.job.commands import CACHE, write_script
from tests.launch.jobs import free_port, run

# The timeout is the default one, so a strict wait outlasts the test's limit.
TWO_WORKERS = """
import multiprocessing
import torch.distributed as dist
from disttune import autotune

def join():
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{{sys.argv[1]}}", rank=rank(), world_size=2)

@disttune.tunable(tactics=["slow", "fast"], collective=True, uniform=True, name="total")
def total(x, *, tactic):
    ran.append(tactic)
    Clock.take(0.05 * (tactic == "slow"))
    dist.all_reduce(x := x.clone())
    return x

def same_tactic():
    assert total(torch.ones(2)).eq(2).all()
    dist.all_gather_object(tactics := [None, None], ran[-1])
    assert tactics[0] == tactics[1], tactics
    return ran[-1]

def work(number):
    os.environ["RANK"] = number
    disttune.comm.communicator.DEFAULT_GRACE_S = disttune.comm.meetings.GATHER_S = {grace_s}
{body}

ran, fork = [], multiprocessing.get_context("fork")
workers = [fork.Process(target=work, args=(number,)) for number in "01"]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
print("@", [worker.exitcode for worker in workers])
"""


def run_workers(folder, verb, body, *options, codes=(0, 0), status=0, grace_s=600):
    script = TWO_WORKERS.format(body=textwrap.indent(textwrap.dedent(body), "    "), grace_s=grace_s)
    job = [sys.executable, "-m", "disttune", verb, *options, write_script(folder, script), str(free_port())]
    output = run(job, folder, status=status)
    assert f"@ {list(codes)}" in output, output
    return output


def tuned_by(path):
    return {entry.key.op: entry.evidence.ranks for entry in read_cache(path)}


@pytest.mark.parametrize("verb", ["tune", "run"])
def test_a_workers_own_block_with_a_file_is_its_own(tmp_path, verb):
    body = """
    join()
    if rank() == 0:
        with autotune(False, "disttune-cache.json"):
            pick("loaded")
        with autotune(cache_path="first.json"):
            pick("first")
    dist.barrier()
    with autotune(cache_path=f"own{rank()}.json", strategy="independent"):
        pick("each")
    """
    saved(tmp_path / CACHE, timed())
    assert "alone" not in run_workers(tmp_path, verb, body)
    assert "first" in tuned_by(tmp_path / "first.json")
    for name in ("own0.json", "own1.json"):
        assert [entry.rank for entry in read_cache(tmp_path / name) if entry.key.op == "each"] == [None]


def test_a_block_without_a_file_shares_the_search_until_the_group_is_destroyed(tmp_path):
    body = """
    join()
    with autotune(strategy="merge"):
        pick("shared")
        dist.barrier(), dist.destroy_process_group()
        if rank() == 0:
            assert pick("after") == "fast"
            Path("done").touch()
    wait_for("done")
    """
    assert "alone" not in run_workers(tmp_path, "tune", body)
    assert tuned_by(tmp_path / CACHE) == {"shared": [0, 1], "after": [0]}


@pytest.mark.parametrize("strategy", ["merge", "broadcast"])
def test_an_op_that_one_worker_calls_is_tuned_alone_under_any_strategy(tmp_path, strategy):
    body = "join()\nassert rank() or pick('op') == 'fast'\ndist.barrier()"
    run_workers(tmp_path, "tune", body, "--strategy", strategy, grace_s=0.2)
    assert tuned_by(tmp_path / CACHE) == {"op": [0]}


def test_a_worker_that_comes_after_the_race_takes_the_pick(tmp_path):
    body = """
    join()
    for turn in (0, 1):
        assert turn != rank() or pick("op") == "fast"
        dist.barrier()
    assert bool(disttune.AutoTuner.get().stats["op"].samples) == (rank() == 0)
    """
    run_workers(tmp_path, "tune", body, grace_s=0.2)
    assert tuned_by(tmp_path / CACHE) == {"op": [0]}


@pytest.mark.parametrize("victim", [0, 1])
def test_the_survivor_of_a_kill_in_a_race_tunes_alone_at_once(tmp_path, victim):
    body = f"""
    join()
    if rank() == {victim}:
        if not os.fork():  # it has the victim's files open
            wait_for("done"), os._exit(0)
        pick("op", lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert pick("op") == pick("next") == "fast"
    Path("done").touch()
    """
    output = run_workers(tmp_path, "tune", body, codes=[-9 * (rank == victim) for rank in (0, 1)])
    assert f"tunes 'op' alone: rank {victim} ended" in output
    assert tuned_by(tmp_path / CACHE) == {"op": [1 - victim], "next": [1 - victim]}


def test_a_collective_op_runs_one_tactic_though_a_member_is_in_its_own_block(tmp_path):
    body = """
    import contextlib
    join()
    with autotune(cache_path="own.json") if rank() else contextlib.nullcontext():
        assert same_tactic() == {!r}
    """
    assert "its group didn't meet" in run_workers(tmp_path, "tune", body.format("slow"), grace_s=0.2)
    run_workers(tmp_path, "tune", "join()\nassert same_tactic() == 'fast'")
    for verb in ("tune", "run"):
        run_workers(tmp_path, verb, body.format("fast"), grace_s=0.2)


def test_the_settings_of_a_block_around_init_process_group_end_with_it(tmp_path):
    body = """
    with autotune(skip_ops=["op"]):
        join()
    pick("op")
    """
    saved(tmp_path / CACHE, timed())
    assert "no tuned tactic for 'op'" in run_workers(tmp_path, "run", body, "--strict", codes=(1, 1), status=1)
    run_workers(tmp_path, "tune", body)
    assert tuned_by(tmp_path / CACHE)["op"] == [0, 1]
