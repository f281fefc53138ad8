"""The pytest plugin: the `rank_pool` fixture and the `ranks` marker."""

import importlib.util
from collections.abc import Iterator

import pytest

from disttune.testing.pool import BACKENDS, DEFAULT_TIMEOUT_S, RankPool

_POOLS = pytest.StashKey[dict[tuple[int, str], RankPool]]()
_USAGE = f"ranks(size=2, backend=None, timeout_s={DEFAULT_TIMEOUT_S:g})"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("disttune").addoption(
        "--rank-backend",
        choices=BACKENDS,
        help="for rank_pool, where a test names none (default: mpi if mpi4py is installed, or else gloo)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_USAGE}: the processes behind disttune's rank_pool fixture")
    config.stash[_POOLS] = {}


@pytest.fixture
def rank_pool(request: pytest.FixtureRequest) -> Iterator[RankPool]:
    """The ranks that the test's `ranks` marker asks for, each with a new tuner. `run` calls a function on all."""
    marker = request.node.get_closest_marker("ranks") or pytest.mark.ranks.mark
    try:
        pool = _pool_for(request.config, *marker.args, **marker.kwargs)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"the marker is {_USAGE}: {str(error).removeprefix('_pool_for() ')}") from None
    pool.test_module = request.module
    yield pool
    pool.reset()


def _pool_for(
    config: pytest.Config, /, size: int = 2, backend: str | None = None, timeout_s: float = DEFAULT_TIMEOUT_S
) -> RankPool:
    backend = backend or config.option.rank_backend or ("mpi" if importlib.util.find_spec("mpi4py") else "gloo")
    wanted = RankPool(size, backend, timeout_s)
    if (pool := config.stash[_POOLS].setdefault((size, backend), wanted)) is wanted:
        config.add_cleanup(pool.close)
    pool.timeout_s = timeout_s
    return pool
