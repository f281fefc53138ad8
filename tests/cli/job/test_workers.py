"""The processes that a program starts itself."""

import os
import sys

import pytest

from disttune.cache import read_cache
from tests.cli.files.caches import saved, timed
from tests.cli.job.commands import CACHE, messages, saved_ops, take_reports, write_script
from tests.launch.jobs import ROOT, free_port, run, run_together

TUNE, RUN = ([sys.executable, "-m", "disttune", verb] for verb in ("tune", "run"))
ENGINE = ["-m", "tests.cli.job.engine"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The command must leave nothing among the temporary files."""
    for name in ("temporary", "job"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    yield tmp_path / "job"
    assert not list(tmp_path.glob("temporary/disttune-*"))


@pytest.mark.parametrize(
    ("how", "device"),
    [
        *((how, "cpu") for how in ("spawn", "fork", "python")),
        *(pytest.param(how, "cuda", marks=pytest.mark.gpu) for how in ("spawn", "fork")),
    ],
)
def test_an_engines_workers_share_the_search_and_are_then_served(folder, how, device):
    gpu = {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]} if device == "cuda" else {}

    def engine(command, rows, status=0):
        output = run([*command, *ENGINE, how, device, rows], folder, status=status, **gpu)
        return output, [(report["picks"], report["timed"], report["alone"]) for report in take_reports(folder)]

    output, reports = engine(TUNE, "2")
    assert reports == [([16, "fast"], True, 0)] * 2, output
    assert "Tuned 3 buckets on 2 ranks" in output and "Tile(width=16)" in output
    assert [entry.evidence.ranks for entry in read_cache(folder / CACHE)] == [[0, 1]] * 3
    assert [path.name for path in folder.iterdir()] == [CACHE]

    before = (folder / CACHE).read_bytes()
    output, reports = engine([*RUN, "--strict"], "2")
    assert reports == [([16, "fast"], False, 0)] * 2, output
    output, reports = engine([*RUN, "--strict"], "100", status=1)
    assert not reports and "scale 100x8 float32" in output.partition("engine had ")[2]
    assert (folder / CACHE).read_bytes() == before


KILLED = """
import multiprocessing
op = disttune.tunable(tactics=["only"], dynamic={"x": 0}, name="op")(lambda x, *, tactic: x + 1)

def in_child(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start(), child.join()

def work():
    for rows in (100, 120, 120, 110, 120):
        op(torch.ones(rows, 8))
    os.kill(os.getpid(), signal.SIGKILL)

op(torch.ones(101, 8))
in_child(work), in_child(lambda: in_child(work))
"""


def test_the_misses_of_killed_children_and_grandchildren_are_all_counted(folder):
    saved(folder / CACHE, timed())
    output = run([*RUN, write_script(folder, KILLED)], folder)
    assert "job.py had 11 misses:\n  op 100x8 to 120x8 float32, 11 calls: never tuned" in output


# As in engines whose first process is rank 0. The last workers are left for Python's exit to stop and await.
PARENT_IS_A_MEMBER = """
import atexit, multiprocessing
import torch.distributed as dist
import disttune.comm.meetings
disttune.comm.meetings.GATHER_S = 60  # so that a loaded machine can't make a rank late for the race
fork, port = multiprocessing.get_context("fork"), sys.argv[1]
op = lambda name: disttune.tunable(tactics=["a", "b"], name=name)(lambda x, *, tactic: x + 1)(torch.ones(2))

def work(rank, name):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    op(name)
    dist.barrier()
    dist.destroy_process_group()

for name in ("first", "second"):
    child = fork.Process(target=work, args=(1, name))
    child.start(), work(0, name), child.join()
    assert child.exitcode == 0
stop = fork.Event()
fork.Process(target=lambda: (stop.wait(), op("last"))).start()
atexit.register(stop.set)
"""


def test_the_first_process_joins_one_group_after_another_and_awaits_its_workers(folder):
    output = run([*TUNE, write_script(folder, PARENT_IS_A_MEMBER), str(free_port())], folder)
    ranks = {entry.key.op: entry.evidence.ranks for entry in read_cache(folder / CACHE)}
    assert ranks == {"first": [0, 1], "second": [0, 1], "last": [0]} and not messages(output), output


ONE_OF_A_GROUP = """
import torch.distributed as dist
import disttune.comm.meetings
disttune.comm.meetings.GATHER_S = 60  # so that a loaded machine can't make a rank late for the race
dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
pick("op")
dist.barrier()
"""


def test_a_group_that_spans_two_commands_shares_the_search_and_each_keeps_the_pick(folder):
    script, port = write_script(folder, ONE_OF_A_GROUP), str(free_port())
    run_together([[*TUNE, "--cache", f"{rank}.json", script, port, rank] for rank in "01"], folder)
    first, second = (read_cache(folder / f"{rank}.json") for rank in "01")
    assert first == second and first[0].evidence.ranks == [0, 1]


@pytest.mark.parametrize("covered", [0, 1])
def test_a_member_that_is_not_under_the_command_is_not_waited_for(folder, covered):
    script, port = write_script(folder, ONE_OF_A_GROUP), str(free_port())
    commands = [[*TUNE, "--timeout", "1"] if rank == covered else [sys.executable] for rank in (0, 1)]
    output = run_together([[*start, script, port, str(rank)] for rank, start in enumerate(commands)], folder)
    assert "don't share their searches" in output and saved_ops(folder / CACHE) == ["op"]


WITH_OPTIONS = """
import multiprocessing
import torch.distributed as dist

def work(rank):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=rank, world_size=2)
    pick(f"stage {rank}"), pick("skipped")
    assert not disttune.AutoTuner.get().stats[f"stage {rank}"].tuned_alone

workers = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in (0, 1)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
    assert worker.exitcode == 0
raise ValueError("afterwards")
"""


def test_the_options_reach_the_workers_and_their_entries_survive_a_failure(folder):
    job = [*TUNE, "--pp", "2", "--skip", "skipped", "--isolate", "30", write_script(folder, WITH_OPTIONS)]
    output = run([*job, str(free_port())], folder, status=1)
    assert messages(output) == ["job.py failed:", f"the finished entries are saved in {CACHE}"], output
    assert "ValueError: afterwards" in output and saved_ops(folder / CACHE) == ["stage 0", "stage 1"]


UNRELATED = """
import subprocess, sys
LOOK = "import sys; print('@', getattr(sys, 'customized', None), {'torch', 'numpy'} & set(sys.modules), sys.path)"
subprocess.run([sys.executable, "-c", LOOK], check=True)
"""


@pytest.mark.parametrize("own", ["", "import sys; sys.customized = 1", "import sys; sys.customized = 1; import gone"])
def test_an_unrelated_child_starts_as_it_does_without_the_command(folder, own):
    (folder / "job.py").write_text(UNRELATED)
    if own:
        (folder / "sitecustomize.py").write_text(own)
    saved(folder / CACHE, timed())
    path = os.pathsep.join(map(str, [folder, ROOT]))
    plain, covered = (run([*start, "job.py"], folder, PYTHONPATH=path) for start in ([sys.executable], RUN))
    assert covered == plain and f"@ {1 if own else None} set()" in plain
