import gc
import os
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest

_TESTS = Path(__file__).parent
# The marker of a package or a file. The innermost counts, so a new test is always in one group.
_GROUPS = {
    ".": "core",
    "cli/doctor/test_launchers.py": "commands",
    "cli/job": "commands",
    "cli/job/test_engine.py": "examples",
    "cli/job/test_launchers.py": "examples",
    "cli/report/test_stragglers.py": "pool",
    "cli/test_docs.py": "commands",
    "comm/test_many_ranks.py": "untimed",
    "comm/test_schedules.py": "untimed",
    "integrations/flashinfer_takeover": "engines",
    "integrations/moe/test_command.py": "engines",
    "integrations/overlap": "compiling",
    "integrations/triton_takeover": "interpreter",
    "integrations/tunable": "untimed",
    "kernels": "compiling",
    "launch": "commands",
    "launch/cluster": "cluster",
    "ranks": "pool",
    "search": "untimed",
    "spec": "untimed",
    "test_install.py": "untimed",
    "testing": "pool",
    "timing/test_compile_pool.py": "compiling",
}


def _group_of(path):
    relative = path.relative_to(_TESTS)
    return next(_GROUPS[str(place)] for place in (relative, *relative.parents) if str(place) in _GROUPS)


def pytest_configure():
    if missing := [name for name in _GROUPS if not (_TESTS / name).exists()]:
        raise pytest.UsageError(f"tests/conftest.py gives markers to paths that are gone: {', '.join(missing)}")
    paths = [os.environ.get("PYTHONPATH"), str(_TESTS / "quick_start")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    sys.path.append(paths[-1])  # which a pool's ranks take in place of the variable


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_finish():
    """The modules and the tests last for the whole run, and would slow every search of the heap."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's extension reports its objects as leaked


def pytest_ignore_collect(collection_path, config):
    """`-m GROUP` doesn't import the files of the other groups, which would take several seconds."""
    wanted = config.option.markexpr
    if wanted in _GROUPS.values() and collection_path.is_file() and _group_of(collection_path) != wanted:
        return True
    return None


def pytest_itemcollected(item):
    item.add_marker(_group_of(item.path))
    if "ranks" in item.fixturenames:  # one pool serves both back ends, as its ranks form a gloo group too
        item.add_marker(pytest.mark.ranks(4, backend="mpi", timeout_s=90))


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not needing_gpu:
        return
    import torch

    if not torch.cuda.is_available():
        for item in needing_gpu:
            could_interpret = item.get_closest_marker("interpreter") and os.environ.get("TRITON_INTERPRET") != "1"
            remedy = ", or Triton's interpreter: TRITON_INTERPRET=1 pytest -m interpreter" if could_interpret else ""
            item.add_marker(pytest.mark.skip(reason=f"needs a CUDA device{remedy}"))


def pytest_terminal_summary(terminalreporter):
    """Says why tests were skipped, in a line for each reason. `-rs` would take one for each test."""
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.most_common():
        terminalreporter.write_line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(autouse=True)
def real_clock_afterwards():
    """`Clock.take` leaves the scripted clock in place."""
    yield
    if (host := sys.modules.get("disttune.timing.host")) is not None:
        host.perf_counter_ns = time.perf_counter_ns
    if (scheduler := sys.modules.get("disttune.selection.scheduler")) is not None:
        scheduler.time = time


@pytest.fixture(params=["mpi", "gloo"], ids=["MPIDist", "TorchDist"])  # pytest-mpi skips any test with the id "mpi"
def ranks(request, rank_pool):
    """Runs a function on the ranks of a job, with the scripted clock, once for each back end."""
    return Ranks(rank_pool, request.param)


class Ranks:
    def __init__(self, pool, backend):
        self._pool, self.backend = pool, backend

    def run(self, body, size=4):
        """What `body(job)` returns on each of the first `size` ranks."""
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
            return self._pool.run(_as_job, body, self.backend, size)[:size]


def _as_job(*args):
    from tests.ranks import worker  # it starts MPI

    return worker.run(*args)
