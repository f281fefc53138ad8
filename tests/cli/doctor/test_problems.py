"""What the doctor makes of findings, those of machines that the tests don't have included."""

import re

import pytest

from disttune.cli.doctor.checks import CHECKS
from disttune.cli.doctor.findings import TIMERS, Findings, Job
from disttune.cli.doctor.problems import find_problems
from disttune.cli.doctor.report import render
from disttune.comm.launcher import Launch

ALONE, TORCHRUN, MPIRUN = Launch("none"), Launch("torchrun", 0, 2), Launch("Open MPI", 0, 2)
H100, CPU = ["cuda: H100", "torch 2.11, cuda 13.0"], ["cpu: EPYC", "torch 2.11"]
MISSING, FAILED = {"missing": True}, {"error": "the cause"}
CUDA_TORCH = {"version": "2.11", "cuda": "13.0", "environment": CPU}
CPU_TORCH = CUDA_TORCH | {"cuda": None}
UNSEEN_GPU = {"on_host": 1, "why": None}
MPICH_LAUNCHER = {"path": "/bin/mpirun", "family": "MPICH", "version": "5.0"}


def gpu(number, name="H100"):
    return {"index": number, "visible": 8, "name": name, "uuid": f"uuid-{number}", "environment": H100}


def sound(rank=0, node="node", cores=(0, 1), variables=None, **changes):
    results = {
        "mpi": {"vendor": "Open MPI", "version": "4.1.6", "mpi4py": "4.1"},
        "mpi start": {"rank": rank, "size": 2, "threads": "MPI_THREAD_MULTIPLE"},
        "python": {"version": "3.12.1", "disttune": None},
        "mpirun": {"path": "/bin/mpirun", "family": "Open MPI", "version": "4.1.6"},
        "torch": CUDA_TORCH,
        "triton": {"version": "3.6.0"},
        "gpu": gpu(rank),
        "nvrtc": {"built": True},
        **{name: {"reading_us": 1003.0 + rank} for name in TIMERS},
        "gloo": {"sum": 1.0},
        "nccl": {"sum": 1.0},
        **changes,
    }
    found = Findings(rank, node, list(cores), variables or {})
    for name, check in CHECKS.items():  # as a real run does, it leaves out what doesn't apply
        if name in results and check.applies(found):
            found.results[name] = results[name]
    return found


def causes(launch, *ranks):
    job = Job(launch, list(ranks))
    problems, text = find_problems(job), render(job)
    assert all(f"problem: {cause}\n    fix: {cure}\n" in text for cause, cure in problems)
    return [problem.cause for problem in problems]


@pytest.mark.parametrize(
    ("launch", "changes"),
    [
        (MPIRUN, {}),
        (MPIRUN, {"mpirun": MPICH_LAUNCHER}),  # the job was started with another one
        (ALONE, {"mpi": MISSING}),
        (ALONE, {"mpi": FAILED, "mpirun": MISSING}),
        (TORCHRUN, {"mpi": FAILED}),
        (ALONE, {"torch": CPU_TORCH, "gpu": {"on_host": 0, "why": None}, "triton": MISSING}),
        (ALONE, {"gpu": UNSEEN_GPU, "variables": {"CUDA_VISIBLE_DEVICES": ""}}),
        (ALONE, {"variables": {"TRITON_INTERPRET": "0", "DISTTUNE_CACHE": ""}}),
        (ALONE, {"variables": {"DISTTUNE_CACHE": "c"}, "cache": {"entries": 2, "environments": [["x", "y"], H100]}}),
    ],
)
def test_what_a_machine_doesnt_need_is_no_problem(launch, changes):
    assert causes(launch, sound(**changes)) == []


@pytest.mark.parametrize(
    ("launch", "changes", "pattern"),
    [
        (MPIRUN, {"mpi": MISSING}, "mpi4py isn't installed"),
        (MPIRUN, {"mpi": FAILED}, "can't load an MPI library: the cause"),
        (ALONE, {"mpi": FAILED}, "can't load an MPI library: the cause"),
        (ALONE, {"mpi start": FAILED}, "MPI doesn't start: the cause"),
        (ALONE, {"mpirun": MPICH_LAUNCHER}, "/bin/mpirun is MPICH's, but mpi4py loads Open MPI"),
        (ALONE, {"torch": CPU_TORCH, "gpu": UNSEEN_GPU}, "built without CUDA"),
        (ALONE, {"gpu": UNSEEN_GPU | {"why": "old driver"}}, "torch can't use it: old driver"),
        (ALONE, {"triton": MISSING}, "Triton isn't installed"),
        (ALONE, {"cuda_event": {"reading_us": 2400.0}}, "cuda_event timer .* too long"),
        (ALONE, {"proton": {"reading_us": 3.0}}, "proton timer .* too short"),
        (
            ALONE,
            {"variables": {"DISTTUNE_CACHE": "c"}, "cache": {"entries": 1, "environments": [["A100", "t"]]}},
            "A100",
        ),
    ],
)
def test_one_fault_is_one_problem(launch, changes, pattern):
    (cause,) = causes(launch, sound(**changes))
    assert re.search(pattern, cause)


@pytest.mark.parametrize("check", CHECKS, ids="{} check".format)  # pytest-mpi skips the id "mpi"
def test_the_failure_of_any_check_is_shown_once_with_its_rank(check):
    failing = sound(0, variables={"DISTTUNE_CACHE": "c"}, **{check: FAILED})
    found = causes(MPIRUN, failing, sound(1))
    assert "the cause" in render(Job(MPIRUN, [failing, sound(1)]))
    assert len(found) == (check != "mpirun")
    assert all(cause.startswith(("rank 0: ", "DISTTUNE_CACHE")) for cause in found)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"torch": CUDA_TORCH | {"version": "2.12"}}, "versions of torch. rank 0: 2.11; rank 1: 2.12"),
        ({"python": {"version": "3.11.0", "disttune": None}}, "versions of Python"),
        ({"gpu": gpu(1, "H200")}, "different devices. rank 0: H100; rank 1: H200"),
        ({"gpu": {"on_host": 0, "why": None}}, "different devices. rank 0: H100; rank 1: cpu: EPYC"),
        ({"gpu": gpu(0)}, "rank 0 and rank 1 share one GPU on node"),
    ],
)
def test_ranks_are_compared(changes, pattern):
    (cause,) = causes(MPIRUN, sound(0), sound(1, **changes))
    assert pattern in cause


def test_cores_are_counted_for_each_host_over_all_of_its_ranks():
    assert causes(MPIRUN, sound(0, cores=[0]), sound(1, cores=[1])) == []
    assert causes(MPIRUN, sound(0, "a", [0]), sound(1, "b", [0])) == []
    (cause,) = causes(MPIRUN, sound(0, cores=[3]), sound(1, cores=[3]))
    assert cause.startswith("2 ranks share 1 core on node")


def test_the_report_says_which_rank_has_which_gpu_and_keeps_names_as_text():
    text = render(Job(MPIRUN, [sound(0), sound(1, "b\x1b[31m\nproblem: [bold]\udcff")], round_trip_us=41.6))
    assert "0: node, 2 cores, cuda:0 of 8, H100" in text
    assert "1: b\\x1b[31m\\nproblem: [bold]\\udcff, 2 cores, cuda:1 of 8, H100" in text
    assert "kineto reads 1000 us as 1003 to 1004" in text
    assert "42 us over MPI" in text
    assert text.endswith("\nNo problems found.\n")
