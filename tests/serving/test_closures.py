"""The containers that a function closes over are in the key, unless it writes to them."""

import pytest
import torch

from disttune import autotune
from tests.integrations.tunable.ops import slow_or_fast, spend
from tests.tuner.scripted import Scripted, pick, restart, rows, tune

pytestmark = pytest.mark.usefixtures("scripted")


def logged_sum(seen, x, dims):
    seen.append(x.shape)
    return x.sum(dims)


def bump(name, counts):
    counts[name] += 1


SUMS = {
    "list": lambda dim: (lambda dims: lambda x: x.sum(dims))([dim]),
    "dict": lambda dim: (lambda options: lambda x: x.sum(**options))({"dim": dim}),
    "set": lambda dim: (lambda dims: lambda x: x.sum(tuple(dims)))({dim}),
    "beside a log": lambda dim: (lambda dims, seen: lambda x: logged_sum(seen, x + 0, dims))([dim], ["start"]),
    "with tensors": lambda dim: (lambda parts: lambda x: parts[0].add(x).sum(parts[1]))([torch.zeros(()), dim]),
    "with a default": lambda dim: (lambda options: lambda x: x.sum(options.setdefault("dim", 0)))({"dim": dim}),
    "default": lambda dim: lambda x, dims=[dim]: x.sum(dims),
}


@pytest.mark.parametrize("kind", SUMS)
def test_functions_that_differ_in_a_container_have_their_own_picks(kind, path):
    square, log = torch.arange(16.0).view(4, 4), []

    def made_for(reduce):
        @slow_or_fast()
        def op(x, *, tactic):
            spend(tactic, log)
            return x.sum(0) if tactic == "fast" else reduce(x)

        return op

    with autotune(cache_path=path):
        assert all(torch.equal(made_for(SUMS[kind](dim))(square), square.sum(dim)) for dim in (0, 1))
    restart()
    with autotune(False, path, strict=True):
        assert all(torch.equal(made_for(SUMS[kind](dim))(square), square.sum(dim)) for dim in (1, 0))
    assert log[-2:] == ["slow", "fast"]


def logging_hooks():
    seen, counts, by_name, names = ["start"], {"calls": 0}, {"calls": []}, {"start"}
    return {
        "append": lambda: seen.append(len(seen)),
        "item": lambda: by_name["calls"].append(1),
        "set": lambda: names.add(len(names)),
        "helper": lambda: bump("calls".strip(), counts),
        "comprehension": lambda: [seen.append(n) for n in range(2)],
        "default": lambda own=["start"]: own.append(1),
    }


@pytest.mark.parametrize("kind", logging_hooks())
def test_a_function_that_logs_keeps_its_key_as_an_argument(kind):
    runner, hook = Scripted(), logging_hooks()[kind]
    tune(runner, [rows(4), hook])
    hook()
    assert pick(runner, [rows(4), hook]) == "fast"
