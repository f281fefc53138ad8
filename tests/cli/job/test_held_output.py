"""Only rank 0's output is shown, until something fails."""

import pytest

from tests.cli.job.commands import command, messages, write_script
from tests.launch.jobs import run

PRINTS = """
for number in range(30):
    print(f"line {number} of rank {rank()}")
os.system(f"echo stderr of a child of rank {rank()} >/dev/stderr")
pick("first"), pick("second")
disttune.init().barrier()
"""


def tune(folder, launcher, ending="", before=(), after=(), **settings):
    arguments = *before, write_script(folder, PRINTS + ending), *after
    return run(command(launcher, *arguments, ranks=settings.pop("ranks", 2)), folder, TMPDIR=folder, **settings)


def test_a_good_run_shows_rank_0_and_each_hint_once(tmp_path):
    skips = "--skip", "secnd", "--skip", "first"
    output = tune(tmp_path, "-n", "own = '--timeout'", skips, ("--budget", "5", "--timeout", "5"))
    assert output.count("of rank 0") == 31 and "line 0 of rank 1" not in output and "child of rank 1" not in output
    assert "The output of rank 1 isn't shown: see --all-output." in output
    assert messages(output)[:1] + messages(output)[-1:] == [
        "job.py gets --budget, as disttune's own options must come before the script",
        "--skip secnd matched no op that job.py called. Did you mean second?",
    ]
    assert output.count("job.py gets") == output.count("matched no op") == 1
    assert not list(tmp_path.glob("*.log"))


def test_a_rank_that_raises_shows_all_before_the_cause_and_another_its_last_lines(tmp_path):
    output = tune(tmp_path, "-n", "1 / 0 if rank() == 1 else time.sleep(200)", ranks=3, status=1)
    assert output.index("line 0 of rank 1") < output.index("child of rank 1") < output.index("failed on rank 1")
    assert output.count("line 0 of rank 1") == 1
    (kept,) = tmp_path.glob("disttune-rank*.log")
    assert "line 29 of rank 2" in output and "line 0 of rank 2" not in output and str(kept) in output
    assert "line 0 of rank 2" in kept.read_text()


def test_a_flood_of_output_loses_only_its_start(tmp_path):
    flood = "print(('x' * 99 + '\\n') * 300_000)\n    print('last words')"
    output = tune(tmp_path, "-n", f"if rank() == 1:\n    {flood}\ndisttune.init().barrier()\n1 / rank()", status=1)
    (kept,) = tmp_path.glob("disttune-rank1-*.log")
    assert "last words" in output and 8 << 20 < kept.stat().st_size < 17 << 20
    assert kept.read_text().startswith("[earlier output was dropped]\n")


@pytest.mark.parametrize(("launcher", "status"), [("-n", 137), ("mpirun", 9), ("torchrun", 1)])
def test_a_killed_ranks_output_is_shown(tmp_path, launcher, status):
    ending = "if rank() == 1:\n    print('last words')\n    os.kill(os.getpid(), 9)\ntime.sleep(200)"
    output = tune(tmp_path, launcher, ending, status=status)
    (kept,) = tmp_path.glob("disttune-rank1-*.log")
    assert "line 0 of rank 1" in kept.read_text() and kept.read_text() in output and "last words" in output
