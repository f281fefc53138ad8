"""The containers that a function closes over are in the key, unless it only writes to them."""

import pytest
import torch

from disttune import autotune
from tests.integrations.tunable.ops import slow_or_fast, spend
from tests.tuner.scripted import Scripted, pick, restart, rows, tune

pytestmark = pytest.mark.usefixtures("scripted")


def with_defaults(options):
    options = dict(options)
    options.update(keepdim=False)
    return options


def summing_in(plan):
    def reduce(x):
        plan["buffer"][:] = x
        plan["used"] = True
        return plan["buffer"].sum(plan["dim"])

    return reduce


SUMS = {
    "list": lambda dim: (lambda dims: lambda x: x.sum(dims))([dim]),
    "dict": lambda dim: (lambda options: lambda x: x.sum(**options))({"dim": dim}),
    "set": lambda dim: (lambda dims: lambda x: x.sum(tuple(dims)))({dim}),
    "beside a log": lambda dim: (lambda dims, log: lambda x: log.append(1) or x.sum(dims))([dim], ["start"]),
    "copied by a helper": lambda dim: (lambda options: lambda x: x.sum(**with_defaults(options)))({"dim": dim}),
    "popped from a copy": lambda dim: (lambda dims: lambda x: x.sum(dims.copy().pop()))([dim]),
    "written to as well": lambda dim: summing_in({"dim": dim, "buffer": torch.zeros(4, 4), "used": True}),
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
            spend(tactic)
            log.append(tactic)
            return x.sum(0) if tactic == "fast" else reduce(x)

        return op

    with autotune(cache_path=path):
        assert all(torch.equal(made_for(SUMS[kind](dim))(square), square.sum(dim)) for dim in (0, 1))
    restart()
    with autotune(False, path, strict=True):
        assert all(torch.equal(made_for(SUMS[kind](dim))(square), square.sum(dim)) for dim in (1, 0))
    assert log[-2:] == ["slow", "fast"]


def logging_hooks():
    seen, counts, by_name, names, mask_cache = ["start"], {"calls": 0}, {"calls": []}, {"start"}, {0: None}

    def count(name="calls"):
        counts[name] += 1
        counts["last"] = object()

    return {
        "append": lambda: seen.append(1),
        "item": lambda: by_name["calls"].append(1),
        "set": lambda: names.add(object()),
        "counter": count,
        "comprehension": lambda: [seen.append(n) for n in range(2)],
        "cache": lambda: mask_cache.setdefault(len(mask_cache), None),
    }


@pytest.mark.parametrize("kind", logging_hooks())
def test_a_function_that_logs_keeps_its_key_as_an_argument(kind):
    runner, hook = Scripted(), logging_hooks()[kind]
    tune(runner, [rows(4), hook])
    hook()
    assert pick(runner, [rows(4), hook]) == "fast"
