"""Isolation and `exhaustive_search` inside real MPI ranks."""

import json
import sys

from disttune.cache import read_cache
from tests.isolation.processes import run, write_script

MPIRUN = ("mpirun", "-n", "2", sys.executable)


def test_a_hang_a_segfault_an_exception_and_a_wrong_answer_are_four_named_failures(tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, sys, torch, disttune
        from tests.isolation.kernels import Doubler

        runner = Doubler([40, "hangs", "segfaults", "raises", "wrong", 5, 25])
        _, tactic = disttune.AutoTuner.get().choose_one("double", [runner], disttune.TuningConfig(), [torch.ones(8)])
        sys.stdout.write(f"rank {os.environ['RANK']} picked {tactic}\\n")
        """,
    )
    done = run(*MPIRUN, "-m", "disttune.tune", "--all-output", "--isolate", "1", script, cwd=tmp_path)
    assert "rank 0 picked 5" in done.stdout and "rank 1 picked 5" in done.stdout
    assert "1 rejected, 3 failed" in done.stdout
    (entry,) = read_cache(tmp_path / "disttune-cache.json")
    failures = {failure.tactic: failure for failure in entry.evidence.failures}
    assert {tactic: failure.kind for tactic, failure in failures.items()} == {
        "hangs": "LaunchTimeoutError",
        "segfaults": "WorkerCrashError",
        "raises": "KeyError",
        "wrong": "VerificationError",
    }
    assert "SIGSEGV" in failures["segfaults"].message


def test_exhaustive_search_deals_the_space_and_gives_every_rank_the_same_result(tmp_path):
    script = write_script(
        tmp_path,
        """
        import json, pathlib, disttune
        from tests.tuner.scripted import Clock

        comm, ran = disttune.init(), set()

        def kernel(ms):
            ran.add(ms)
            if ms == 13 or (ms == 1 and comm.rank == 1):
                raise OSError(f"not {ms}")
            Clock.take(ms / 1000)

        def search(space, kernel, **options):
            return disttune.exhaustive_search(space, None, None, kernel, lambda c: (c,), comm=comm, top_k=2, **options)

        result = search([1, 30, 4, 32, 13, 34, 16, 36, 38, 40, 42, 44], kernel)
        try:
            search([1] * (1 + comm.rank), kernel)
        except disttune.DistributedError as error:
            mismatch = str(error)

        def start_mpi(config):
            from mpi4py import MPI
            assert MPI.COMM_WORLD.Get_size() == 1

        isolated = search([0], start_mpi, single_run_timeout_sec=60, quiet=True)
        report = dict(
            ran=sorted(ran), mismatch=mismatch, isolated=len(isolated.successes),
            order=[(m.config, m.median_us) for m in result.successes],
            failures=[(config, kind.__name__, text) for config, kind, text in result.failures],
        )
        pathlib.Path(f"{comm.rank}.json").write_text(json.dumps(report))
        """,
    )
    done = run(*MPIRUN, script, cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert done.stdout.count("10 succeeded, 2 failed") == 1
    assert first["order"] == second["order"]
    assert [config for config, _ in first["order"][:2]] == [4, 16]
    assert first["failures"] == second["failures"] == [[1, "OSError", "not 1"], [13, "OSError", "not 13"]]
    on_both = set(first["ran"]) & set(second["ran"])
    assert len({*first["ran"], *second["ran"]}) == 12
    assert {1, 4, 16} <= on_both and len(on_both) <= 5
    assert "1 configs" in second["mismatch"] and "2 configs" in first["mismatch"]
    assert first["isolated"] == 1
