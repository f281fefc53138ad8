"""Runs that succeed, under each launcher."""

import sys

import pytest

from tests.cli.job.commands import CACHE, command, messages, saved_ops, take_reports, write_script
from tests.launch.jobs import ROOT, run

ARGUMENTS = ["--", "-n", "3", "", "--cache", "two words", "--help", "--"]

EXAMPLE = f"""
import runpy
import disttune.comm.meetings

disttune.comm.meetings.GATHER_S = 60  # so that a loaded machine can't make a rank late for the race
sys.argv[1:] = ["--check", "--prompt-tokens", "1", "--new-tokens", "2"]
runpy.run_path({str(ROOT / "examples" / "model.py")!r}, run_name="__main__")
tuner = disttune.AutoTuner.get()
picks = sorted(repr((entry.key, entry.tactic)) for entry in tuner.state.table.in_use())
report(picks=picks, timed=was_timed("disttune::linear"), misses=tuner.stats["disttune::linear"].misses)
"""

# Everything that a model's script may do about ranks and processes itself.
SELF_SUFFICIENT = """
import multiprocessing
import torch.distributed as dist


def in_child(cache):
    if cache is None:
        return pick("outer"), pick("only in a child")
    with disttune.autotune(False, cache):
        return pick("own file")


if __name__ == "__main__":
    if "PMI_RANK" in os.environ:
        from mpi4py import MPI

        MPI.Init()
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("gloo", **alone)
    total = torch.ones(1)
    dist.all_reduce(total)
    comm = disttune.init()
    picks = [pick("outer")]
    with disttune.autotune():
        picks.append(pick("inner"))
    with disttune.autotune(cache_path="own.json"):
        picks.append(pick("own file"))
    dist.destroy_process_group()

    fork = multiprocessing.get_context("fork")
    with fork.Pool(1) as pool:
        forked = pool.apply(in_child, [None])
    for _ in range(10):  # a child's SIGTERM isn't the rank's, however early it comes
        child = fork.Process(target=time.sleep, args=(200,))
        child.start(), child.terminate(), child.join()
    if (pid := os.fork()) == 0:
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
    spawned = "fast"
    if rank() == comm.world_size - 1:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            spawned = pool.apply(in_child, ["own.json"])

    if "PMI_RANK" in os.environ:
        MPI.Finalize()
    os.chdir(os.sep)
    picks.append(pick("elsewhere"))
    os.chdir(Path(__file__).parent)
    sizes = [int(total), comm.world_size, int(os.environ.get("LOCAL_WORLD_SIZE", 1))]
    report(argv=sys.argv, sizes=sizes, picks=picks, forked=forked, spawned=spawned)
    sys.exit(0)
"""


@pytest.mark.parametrize(("launcher", "ranks"), [("mpirun", 8), ("torchrun", 2), ("-n", 2), ("none", 1)])
def test_the_example_leaves_one_file_and_one_set_of_picks_and_a_rerun_times_nothing(tmp_path, launcher, ranks):
    script = write_script(tmp_path, EXAMPLE)
    output = run(command(launcher, script, ranks=ranks), tmp_path)
    first = take_reports(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == [CACHE, "job.py"]
    assert len(first[0]["picks"]) == 4
    assert [(report["picks"], report["timed"]) for report in first] == [(first[0]["picks"], True)] * ranks
    assert output.count("against plain torch: ok") == 1
    assert output.count(f"Tuned 4 buckets on {ranks} rank") == 1
    assert "1/1 buckets" in output

    saved, ranks = (tmp_path / CACHE).read_bytes(), min(ranks, 2)
    output = run(command(launcher, script, ranks=ranks), tmp_path)
    second = [(report["picks"], report["timed"], report["misses"]) for report in take_reports(tmp_path)]
    assert second == [(first[0]["picks"], False, 0)] * ranks
    assert output.count("Nothing was timed: 4 buckets came from") == 1
    assert not messages(output) and "1/1 buckets" not in output
    assert sorted(path.name for path in tmp_path.iterdir()) == [CACHE, "job.py"]
    assert (tmp_path / CACHE).read_bytes() == saved


@pytest.mark.parametrize(("launcher", "ranks"), [("mpirun", 2), ("torchrun", 2), ("-n", 2), ("none", 1)])
def test_a_script_with_its_own_groups_contexts_and_processes(tmp_path, launcher, ranks):
    # A container's variables must not mislead the script about a job that mpirun started.
    stale = {"RANK": 0, "WORLD_SIZE": 1} if launcher == "mpirun" else {}
    output = run(command(launcher, write_script(tmp_path, SELF_SUFFICIENT), *ARGUMENTS), tmp_path, **stale)
    expected = {"argv": ["job.py", *ARGUMENTS], "sizes": [ranks] * 3, "picks": ["fast"] * 4}
    expected |= {"forked": ["fast", "fast"], "spawned": "fast", "pid": None}
    assert [report | {"pid": None} for report in take_reports(tmp_path)] == [expected] * ranks
    assert saved_ops(tmp_path / CACHE) == ["elsewhere", "inner", "only in a child", "outer", "own file"]
    assert "own file" in saved_ops(tmp_path / "own.json")
    assert output.count("Tuned 5 buckets") == 1 and not messages(output)
    assert sorted(path.name for path in tmp_path.iterdir()) == [CACHE, "job.py", "own.json"]


def test_the_options_reach_the_tuner(tmp_path):
    body = """
    picks = {op: pick(op) for op in ("a", "b", "c", "d")}
    comm = disttune.init()
    groups = [comm.mapping.tp_size, comm.mapping.pp_size]
    timed = [op for op in picks if was_timed(op)]
    report(picks=list(picks.values()), timed=timed, groups=groups, kind=type(comm).__name__)
    """
    script, cache = write_script(tmp_path, body), ["--cache", "new folder/picks.json"]

    def tune(launcher, *options):
        output = run(command(launcher, *cache, *options, script), tmp_path)
        return output, take_reports(tmp_path)

    options = ["--strategy", "BROADCAST", "--tp", "2", "--backend", "gloo", "--skip", "b", "--skip", "c", "--quiet"]
    output, reports = tune("mpirun", *options)
    assert output == ""
    assert [report["timed"] for report in reports] == [["a", "d"], []]
    assert [report["picks"] for report in reports] == [["fast", -1, -1, "fast"]] * 2
    assert (reports[0]["groups"], reports[0]["kind"]) == ([2, 1], "Communicator")

    output, (report,) = tune("none", "--budget", "0")
    assert (report["picks"], report["timed"]) == (["fast", -1, -1, "fast"], [])
    assert "b has untuned buckets" in output and "c has untuned buckets" in output

    _, (report,) = tune("none", "--retune", "--skip", "d")
    assert report["timed"] == ["a", "b", "c"]
    assert saved_ops(tmp_path / cache[1]) == ["a", "b", "c", "d"]


def test_nothing_to_tune_and_a_warning_from_every_rank_are_each_said_once(tmp_path):
    script = write_script(tmp_path, "disttune.log.logger.warning('[bold]odd\\x1b[0m')")
    output = run(command("-n", script), tmp_path)
    assert messages(output) == ["[bold]odd\\x1b[0m", "nothing to tune: job.py called no tunable op"]


def test_groups_that_do_not_fit_the_job_are_refused_once(tmp_path):
    output = run(command("mpirun", "--tp", "3", write_script(tmp_path, "report()")), tmp_path, status=1)
    assert output.count("\n") == 1 and "tp_size" in output
    assert not take_reports(tmp_path)


def test_importing_and_help_need_no_torch():
    assert "torch" not in run([sys.executable, "-X", "importtime", "-c", "import disttune"]).split()
    output = run([sys.executable, "-X", "importtime", "-m", "disttune.tune", "--help"])
    assert "usage: python -m disttune.tune" in output and "disttune.cli.options" in output.split()
    assert not {"torch", "mpi4py"} & set(output.split())
