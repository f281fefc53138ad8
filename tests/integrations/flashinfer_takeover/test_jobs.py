"""The commands on real ranks, with FlashInfer's real tuner."""

import os
import sys
from pathlib import Path

from disttune.cache import read_cache
from tests.cli.job.commands import CACHE, command, take_reports
from tests.integrations.flashinfer_takeover import package
from tests.launch import jobs

package.require()

PROGRAM = Path(__file__).with_name("program.py")
TACTICS, BEST = 24, 17
RUN = [sys.executable, "-m", "disttune", "run"]


def start(arguments, folder):
    path = os.pathsep.join([jobs.environment()["PYTHONPATH"], str(package.FOLDER)])
    output = jobs.run(arguments, folder, PYTHONPATH=path)
    return output, take_reports(folder)


def tactics_launched(report, times=1):
    return {int(tactic) for tactic, count in report["launches"].items() if count >= times} - {-1}


def tactics_timed(report):
    """A first launch isn't timed, and both ranks may make it."""
    return tactics_launched(report, 3)  # there are two buckets


def test_two_ranks_divide_the_tactics_and_a_restart_times_nothing(tmp_path):
    output, reports = start(command("mpirun", PROGRAM), tmp_path)
    shares = list(map(tactics_timed, reports))
    assert shares[0] | shares[1] == set(range(TACTICS)), output
    # Ranks take work as they become free, and both run the finalists.
    assert all(len(share) <= 0.8 * TACTICS for share in shares), shares
    for report in reports:
        assert (report["found before"], report["found"]) == ([False, 0, -1], [True, 0, BEST])
        assert (report["served"], report["timed by FlashInfer"]) == ([BEST, BEST], [])
    entries = list(read_cache(tmp_path / CACHE))
    assert [(entry.key.op, entry.tactic, entry.evidence.verified) for entry in entries] == 2 * [
        ("flashinfer:moe", BEST, True)
    ]

    _, reports = start(command("mpirun", PROGRAM), tmp_path)
    assert list(map(tactics_launched, reports)) == [{BEST}, {BEST}]  # its check
    assert list(read_cache(tmp_path / CACHE)) == entries

    _, [report] = start([*RUN, "--strict", PROGRAM], tmp_path)
    assert report["found before"] == [True, 0, BEST]
    assert (report["launches"], report["timed by FlashInfer"]) == ({str(BEST): 1}, [])


def test_an_engines_workers_with_flashinfers_own_process_group(tmp_path):
    output, reports = start(command("python", "--timeout", "60", PROGRAM, str(jobs.free_port())), tmp_path)
    assert len(reports) == 2
    for report in reports:
        assert len(tactics_timed(report)) < TACTICS, output
        assert (report["served"], report["staged"], report["reducing"]) == ([BEST, BEST], BEST, BEST), output
        assert report["unchecked"] == report["outer"] == BEST, output
        assert report["timed by FlashInfer"] == []
    assert "'flashinfer:reducing' is left to FlashInfer's tuner, because its kernels communicate" in output
    assert "collective=True" not in output and "no common pick for 'flashinfer:unchecked'" not in output
    # FlashInfer promises its group one tactic, also where the ranks' keys differ.
    assert reports[0]["uneven"] == reports[1]["uneven"] == [0, 0], output
    assert "no common pick for 'flashinfer:uneven'" in output
    places = [entry for entry in read_cache(tmp_path / CACHE) if entry.key.op == "flashinfer:stage"]
    assert [entry.evidence.ranks for entry in places] == 6 * [[0, 1]]


def test_an_unknown_release_is_left_alone_and_nothing_is_imported_for_the_program(tmp_path):
    (tmp_path / "flashinfer").mkdir()
    (tmp_path / "flashinfer/__init__.py").write_text("__version__ = '9.1'")
    (tmp_path / "job.py").write_text(
        "import sys\n"
        "assert 'flashinfer' not in sys.modules\n"
        "import flashinfer\n"
        "from disttune.integrations.flashinfer import install\n"
        "install()\n"
        "assert 'disttune.integrations.flashinfer.internals' not in sys.modules\n"
    )
    output, _ = start(command("python", "job.py"), tmp_path)
    assert output.count("FlashInfer 9.1 is left to its own tuner") == 1
