"""A finalist is compiled once, however many Triton caches the ranks have."""

import json
from unittest import mock

import pytest

from disttune import autotune
from disttune.triton_internals import cache_entries

pytest.importorskip("triton")
from tests.ranks.triton_op import FINALISTS, TACTICS, compiling_op


def tune(job, cache, arch=90, alter=lambda files: files):
    """The tactics that this rank compiled, the finalists' binaries, and how many kernels it sent."""
    job.start()
    read = cache_entries.read_files
    with (
        compiling_op(cache, arch) as op,
        mock.patch.object(cache_entries, "read_files", side_effect=lambda paths: alter(read(paths))) as sent,
        autotune(strategy="parallel"),
    ):
        assert op.pick() == 5
    return op.compiled, [op.binaries[tactic] for tactic in FINALISTS], sent.call_count


def groups_in(cache):
    return [json.loads(path.read_text())["child_paths"] for path in cache.glob("*/__grp__*")]


def test_two_hosts_of_two_ranks_compile_each_candidate_once(ranks, tmp_path):
    compiled, binaries, sent = zip(*ranks.run(lambda job: tune(job, tmp_path / str(job.rank // 2))), strict=True)
    assert sorted(tactic for own in compiled for tactic in own) == list(range(TACTICS))
    assert binaries == (binaries[0],) * 4 and sum(sent) == len(FINALISTS)
    for host in range(2):
        groups = groups_in(cache := tmp_path / str(host))
        assert len(groups) == len(FINALISTS.union(*compiled[2 * host : 2 * host + 2]))
        assert all(path.startswith(str(cache)) for group in groups for path in group.values())


@pytest.mark.parametrize("hosts", [1, 2])
def test_ranks_that_share_a_cache_send_nothing(ranks, tmp_path, hosts):
    def body(job):
        with mock.patch("socket.gethostname", return_value=f"host {job.rank % hosts}"):
            return tune(job, tmp_path)

    compiled, _, sent = zip(*ranks.run(body, 2), strict=True)
    assert (sum(map(len, compiled)), sent) == (TACTICS, (0, 0))


def test_a_kernel_for_another_gpu_is_not_stored(ranks, tmp_path):
    results = ranks.run(lambda job: tune(job, tmp_path / str(job.rank), arch=[90, 80][job.rank]), 2)
    for rank, (compiled, _, _) in enumerate(results):
        assert compiled >= FINALISTS
        assert len([path for path in (tmp_path / str(rank)).iterdir() if path.is_dir()]) == len(compiled)


def test_an_entry_with_a_path_for_a_name_is_not_stored(ranks, tmp_path):
    def body(job):
        return tune(job, tmp_path / str(job.rank), alter=lambda files: files | {"x/../../escaped": b""})

    assert all(compiled >= FINALISTS for compiled, _, _ in ranks.run(body, 2))
    assert not list(tmp_path.rglob("*escaped*"))
