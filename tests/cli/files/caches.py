"""Cache files, and the commands run on them in this process."""

import contextlib
import io
from typing import NamedTuple

from disttune.cache import Environment, Evidence, encode_tactic, save_entries
from disttune.cli import main
from disttune.cli.cache_input import as_served, open_stored
from tests.cache.samples import make_entry

A100 = Environment("cuda: NVIDIA A100", "torch 2.11.0, cuda 13.0")
UPGRADED = Environment("cuda: NVIDIA H100 80GB HBM3", "torch 2.13.0, cuda 13.0")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        """Without the padding of the columns."""
        return [" ".join(line.split()) for line in self.out.splitlines()]


def disttune(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(list(map(str, arguments)))
    return Outcome(status, out.getvalue(), err.getvalue())


def succeed(*arguments):
    outcome = disttune(*arguments)
    assert (outcome.status, outcome.err) == (0, "")
    return outcome


def refusal(*arguments):
    status, out, err = disttune(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    return err


def timed(size=16, tactic="fast", time_us=10.0, others=("slow",), op="linear", evidence=(), **changes):
    """An entry whose other candidates, the fallback among them, took 20 µs."""
    times = [(tactic, time_us), *((other, 20.0) for other in (-1, *others) if other != tactic)]
    finalists = [{"runner": "GemmRunner", "tactic": encode_tactic(t), "time_us": us} for t, us in times]
    found = {"time_us": time_us, "margin_us": 0.1, "default_us": 20.0, "verified": True, "finalists": finalists}
    return make_entry(size, op, tactic, evidence=Evidence(found | {"listed": len(times)} | dict(evidence)), **changes)


def collective(name, sizes, **changes):
    """The parts of one tuning, whose ranks have different shapes."""
    return [
        timed(size, name, others=("ring",), group_size=2, tuning_id=name, parts=len(sizes), **changes) for size in sizes
    ]


def served(path):
    stored = open_stored(path)
    return [as_served(entry, stored) for entry in stored.entries]


def saved(path, *entries):
    save_entries(path, entries)
    return path
