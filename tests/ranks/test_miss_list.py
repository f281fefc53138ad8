"""The list of misses at the end of `disttune run`."""

import contextlib
import io
from unittest import mock

from disttune.cli.job import misses
from disttune.serving.miss_log import MissLog
from tests.ranks.scripted import Op


def finish(job, *, late=(), wait_s=20):
    tuner = job.start()
    tuner.state.misses = log = MissLog(warns=False)
    if job.rank > 0:
        Op({}, "most").pick()
    if job.rank == 3:
        Op({}, "one").pick()
    account = misses.account_of(misses.misses_in(log, tuner.state.explainer), has_failed=False)
    job.barrier()
    with contextlib.redirect_stderr(io.StringIO()) as err, mock.patch.object(misses, "WAIT_S", wait_s):
        for turn in (False, True):
            if (job.rank in late) == turn:
                misses.list_misses(job.comm.mailbox, account, "job.py")
            job.barrier()
    return [line.partition(": never")[0].strip() for line in err.getvalue().splitlines()]


def test_rank_0_lists_the_misses_of_all(ranks):
    lines = [
        "disttune: job.py had 4 misses:",
        "most 4x2 float32, 3 calls on rank 1, rank 2 and rank 3",
        "one 4x2 float32, 1 call on rank 3",
    ]
    assert ranks.run(finish) == [lines, [], [], []]


def test_nobody_waits_long_for_a_rank_which_then_lists_its_own(ranks):
    def body(job):
        with mock.patch.multiple(misses, _ANSWER_S=0.05, _LAST_SEND_S=0.05):
            return [finish(job, late=[late], wait_s=0.05) for late in (0, 1)]

    own = ["disttune: job.py had 1 miss:", "most 4x2 float32, 1 call on rank 1"]
    assert ranks.run(body, 2) == [[[], []], [own, own]]
