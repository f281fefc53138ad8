"""A rank that is really gone. Over MPI the launcher ends the whole job at once, so this is for torch.distributed."""

import sys

import pytest

from tests.launch.jobs import run
from tests.ranks.scripted import files_in


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("killed") for _ in range(2)]
    run([sys.executable, "-m", "tests.ranks.forked_job", *folders])
    return folders


@pytest.mark.parametrize("victim", [0, 1])
def test_the_survivors_name_a_killed_rank(folders, victim):
    for rank in {0, 1, 2} - {victim}:
        error = (folders[victim] / f"killed{rank}.out").read_text()
        assert error.startswith("DistributedError")
        assert ("its host (rank 0, or torchrun) is gone" if victim == 0 else "rank 1: no answer for 3 s") in error


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rerun_under_srun_tunes_only_the_rest(folders, victim):
    everyone = [0, 1, 2]
    for rank in everyone:
        assert (folders[victim] / f"resumed{rank}.out").read_text() == str((everyone, [1, 2], [0, 1], [everyone] * 2))
    assert [name for name in files_in(folders[victim]) if not name.endswith(".out")] == ["cache.json"]
