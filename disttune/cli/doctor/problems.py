"""From findings to problems, each with its fix."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from disttune.cli.doctor.findings import DELAY_US, TIMERS, Findings, Job, Problem, reads_true
from disttune.comm.errors import list_by_state, name_ranks
from disttune.comm.launcher import Launch

Key = TypeVar("Key", bound=Hashable)

OWN_MPIRUN = (
    "Start the job with the mpirun of the library that mpi4py loads, or set MPI4PY_LIBMPI to the path of the "
    "launcher's libmpi.so. If disttune's 'mpich' extra hides the cluster's MPI, run: pip uninstall mpich"
)
_MPICH_FAMILY = ("MPICH", "Intel MPI", "MVAPICH")
_PROFILER = "Only bench uses it: pass timer='event' there, or stop any other profiler, such as Nsight or DCGM's."
_GPU_TIMER = "Stop the other programs that nvidia-smi lists on this GPU, and check its health with nvidia-smi -q."
_INTERFACE = "Set {}_SOCKET_IFNAME to a network interface that the hosts share, or to lo on a single host."
# For the checks that only fail or pass: what it means, and the fix.
_FAILURES = {
    "python": ("Python's installation can't be read", "Check the interpreter, and that TMPDIR is writable."),
    "torch": ("torch can't be imported", "Reinstall it: pip install --force-reinstall 'torch>=2.11'"),
    "triton": ("Triton can't be imported", "Reinstall the version of Triton that your torch requires."),
    "gpu": ("the GPU can't be used", "Check that nvidia-smi shows it with free memory, and that torch supports it."),
    "nvrtc": (
        "the timing kernels can't be built, so CUDA timing is slower and less exact",
        "Reinstall torch, which brings NVRTC, in a build for a CUDA that supports this GPU.",
    ),
    "gloo": ("a gloo process group can't be made", _INTERFACE.format("GLOO")),
    "nccl": ("an NCCL process group can't be made", f"{_INTERFACE.format('NCCL')} NCCL_DEBUG=INFO says more."),
}


def find_problems(job: Job) -> list[Problem]:
    """What several ranks have in common is one problem, which names them unless it is all."""
    problems = [job.fatal] if job.fatal else []
    having: dict[Problem, list[int]] = defaultdict(list)
    for found in job.ranks:
        for problem in (*_mpi(found, job.launch), *_failures(found), *_gpu(found), *_timers(found)):
            having[problem].append(found.rank)
    for problem, ranks in having.items():
        where = "" if len(ranks) == len(job.ranks) else f"{name_ranks(ranks)}: "
        problems.append(problem._replace(cause=where + problem.cause))
    return [*problems, *_cache(job.ranks), *_differences(job.ranks), *_crowding(job.ranks)]


def mpi_family(vendor: str | None) -> str | None:
    """Whose launcher a library needs, by the names that `Launch` uses."""
    return "MPICH" if vendor in _MPICH_FAMILY else vendor if vendor == "Open MPI" else None


def group(ranks: Iterable[Findings], key: Callable[[Findings], Key]) -> dict[Key, list[Findings]]:
    groups = defaultdict(list)
    for found in ranks:
        groups[key(found)].append(found)
    return groups


def _mpi(found: Findings, launch: Launch) -> Iterator[Problem]:
    library, started, mpirun = found.of("mpi"), found.of("mpi start"), found.of("mpirun")
    # Without a launcher, a machine with both mpi4py and an mpirun is taken to be meant for MPI.
    if not launch.is_mpi and (launch.launcher != "none" or "path" not in mpirun or "missing" in library):
        return
    if "missing" in library:
        yield Problem("mpi4py isn't installed", "Install disttune's 'mpi' extra, or start the job with torchrun.")
    if error := found.error("mpi"):
        yield Problem(
            f"mpi4py can't load an MPI library: {error}",
            "Put the folder of your MPI's libmpi.so in LD_LIBRARY_PATH, or set MPI4PY_LIBMPI to the file. "
            "On a machine without MPI, install disttune's 'mpich' extra.",
        )
    if error := found.error("mpi start"):
        yield Problem(
            f"MPI doesn't start: {error}",
            "See the library's whole message with: mpirun -n 1 python -m mpi4py.bench helloworld",
        )
    if launch.is_mpi and started.get("size", launch.world_size) != launch.world_size:
        yield Problem(
            f"{launch.launcher} started {launch.world_size} ranks, but the MPI library ({library['vendor']}) puts "
            f"each in a world of size {started['size']}",
            OWN_MPIRUN,
        )
    families = mpi_family(library.get("vendor")), mpirun.get("family")
    if launch.world_size == 1 and all(families) and families[0] != families[1]:
        yield Problem(
            f"{mpirun['path']} is {families[1]}'s, but mpi4py loads {library['vendor']}, so its N ranks would be "
            "N worlds of size 1",
            OWN_MPIRUN,
        )
    if started.get("threads", "MPI_THREAD_MULTIPLE") != "MPI_THREAD_MULTIPLE":
        yield Problem(
            f"MPI gives {started['threads']}, not MPI_THREAD_MULTIPLE, so a busy rank can't be told from a dead one",
            "Unset MPI4PY_RC_THREAD_LEVEL and MPI4PY_RC_THREADS, or use an MPI that was built with threads.",
        )


def _failures(found: Findings) -> Iterator[Problem]:
    for check, (meaning, fix) in _FAILURES.items():
        if error := found.error(check):
            yield Problem(f"{meaning}: {error}", fix)
    if found.variables.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        yield Problem(
            "TRITON_INTERPRET is on, so Triton kernels run in Python and their times mean nothing",
            "Unset TRITON_INTERPRET.",
        )


def _gpu(found: Findings) -> Iterator[Problem]:
    gpu, torch, visible = found.of("gpu"), found.of("torch"), found.variables.get("CUDA_VISIBLE_DEVICES")
    if gpu.get("on_host") and visible not in ("", "-1"):  # those two hide it on purpose
        if not torch["cuda"]:
            yield Problem(
                f"the host has an NVIDIA GPU, but torch {torch['version']} is built without CUDA",
                "Install a CUDA build of torch, or set CUDA_VISIBLE_DEVICES='' if you mean to tune on the CPU.",
            )
        else:
            yield Problem(
                f"the host has an NVIDIA GPU, but torch can't use it: {gpu['why'] or 'it sees no device'}",
                f"Check that nvidia-smi works and shows a driver for CUDA {torch['cuda']}"
                + ("." if visible is None else f", and that CUDA_VISIBLE_DEVICES={visible} names a GPU that it lists."),
            )
    if "uuid" in gpu and "missing" in found.of("triton"):
        yield Problem(
            "Triton isn't installed, so linear has only torch's tactic, and bench lacks its default timer",
            "Install disttune's 'triton' extra.",
        )


def _timers(found: Findings) -> Iterator[Problem]:
    for name in TIMERS:
        fix = _GPU_TIMER if name.startswith("cuda_") else _PROFILER
        if name == "host":
            fix = "Tune on a machine with idle cores, and stop whatever else runs on this one."
        if error := found.error(name):
            yield Problem(f"the {name} timer fails: {error}", fix)
        elif (result := found.of(name)) and not reads_true(result["reading_us"]):
            wrong = "long" if result["reading_us"] > DELAY_US else "short"
            yield Problem(f"the {name} timer reads a delay of {DELAY_US:g} us as much too {wrong}", fix)


def _cache(ranks: list[Findings]) -> Iterator[Problem]:
    """Rank 0 shares its file with the others, so only the first rank's counts."""
    cache = ranks[0].of("cache")
    if error := ranks[0].error("cache"):
        yield Problem(f"DISTTUNE_CACHE: {error}", "Point it at a file that disttune tune wrote, or unset it.")
    ours = {tuple(found.of(check).get("environment", ())) for found in ranks for check in ("torch", "gpu")}
    theirs = [tuple(environment) for environment in cache.get("environments", ())]
    if theirs and ranks[0].of("gpu") and ours.isdisjoint(theirs):
        yield Problem(
            f"DISTTUNE_CACHE has no entry for these devices and libraries, but for {' with '.join(theirs[0])}",
            "Tune again on this machine, with --cache naming the same file: it keeps the entries of both.",
        )


def _differences(ranks: list[Findings]) -> Iterator[Problem]:
    same_software = "Give every rank the same environment: ranks send each other pickles, and entries name versions."
    for what, check, field in (
        ("Python", "python", "version"),
        ("disttune", "python", "disttune"),
        ("torch", "torch", "version"),
        ("CUDA", "torch", "cuda"),
        ("Triton", "triton", "version"),
        ("MPI", "mpi", "version"),
    ):
        # MPI counts only where the job runs on it.
        known = [found for found in ranks if found.of(check) and (check != "mpi" or found.of("mpi start"))]
        versions = {found.rank: found.of(check).get(field) or "none" for found in known}
        if len(set(versions.values())) > 1:
            yield Problem(f"the ranks have different versions of {what}. {list_by_state(versions)}", same_software)
    devices = {found.rank: device_model(found) for found in ranks if found.of("gpu")}
    if len(set(devices.values())) > 1:
        yield Problem(
            f"the ranks have different devices. {list_by_state(devices)}",
            "Tune each model in a job of its own, since a candidate that is dealt to a slower one loses unfairly.",
        )


def device_model(found: Findings) -> str:
    return str(found.of("gpu").get("name") or found.of("torch")["environment"][0])


def _crowding(ranks: list[Findings]) -> Iterator[Problem]:
    for uuid, sharing in group(ranks, lambda found: found.of("gpu").get("uuid")).items():
        if uuid is not None and len(sharing) > 1:
            yield Problem(
                f"{name_ranks(found.rank for found in sharing)} share one GPU on {sharing[0].host}, so they take "
                "turns to time, and NCCL refuses them",
                "Start one rank for each GPU, and let CUDA_VISIBLE_DEVICES show them all. If you share it on purpose, "
                "to compile on more cores, use the mpi or gloo back end.",
            )
    for host, neighbours in group(ranks, lambda found: found.host).items():
        cores = len({core for found in neighbours for core in found.cores})
        if len(neighbours) > cores:
            yield Problem(
                f"{len(neighbours)} ranks share {cores} core{'s' * (cores > 1)} on {host}, so CPU times include "
                "waits for a core",
                f"Start at most {cores} there, or give the job more cores (--bind-to none, --cpus-per-task).",
            )
