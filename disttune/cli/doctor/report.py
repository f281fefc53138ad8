"""The doctor's report, as plain text."""

from collections.abc import Callable, Iterator

from disttune.cache.text import counted
from disttune.cli.doctor.findings import DELAY_US, TIMERS, Findings, Job
from disttune.cli.doctor.problems import device_model, find_problems, group, mpi_family
from disttune.cli.terminal import printable
from disttune.comm.errors import name_ranks
from disttune.comm.launcher import Launch

_LABEL_WIDTH = 12


def render(job: Job) -> str:
    lines = []
    for label, values in _facts(job):
        lines += [f"{'' if index else label:<{_LABEL_WIDTH}}{value}" for index, value in enumerate(values)]
    problems = find_problems(job)
    for problem in problems:
        lines += ["", f"problem: {problem.cause}", f"    fix: {problem.fix}"]
    lines += ["", f"{counted(len(problems), 'problem')} found." if problems else "No problems found."]
    return "".join(printable(line).replace("\n", "\\n") + "\n" for line in lines)


def _facts(job: Job) -> Iterator[tuple[str, list[str]]]:
    def each(describe: Callable[[Findings], str]) -> list[str]:
        groups = {text: ranks for text, ranks in group(job.ranks, describe).items() if text}
        if [len(ranks) for ranks in groups.values()] == [len(job.ranks)]:
            return list(groups)
        return [f"{name_ranks(found.rank for found in ranks)}: {text}" for text, ranks in groups.items()]

    yield "launcher", [_launcher(job)]
    yield "versions", each(_versions)
    yield "MPI", each(lambda found: _mpi(found, job.launch))
    yield "mpirun", each(_mpirun)
    yield "back ends", each(lambda found: _back_ends(found, job.launch))
    yield "ranks", [f"{found.rank}: {_place(found)}" for found in job.ranks]
    yield "timers", [text for name in TIMERS if (text := _timer(name, job.ranks))]
    yield "cache", _cache(job.ranks[0])
    yield "round trip", [_round_trip(job)]


def _launcher(job: Job) -> str:
    launch = job.launch
    if launch.launcher in ("none", "unknown"):
        return launch.launcher
    text = f"{launch.launcher}, {counted(launch.world_size, 'rank')}"
    if len(job.ranks) < launch.world_size:
        return f"{text}; this is what rank {launch.rank} found"
    return f"{text} on {counted(len({found.host for found in job.ranks}), 'host')}"


def _versions(found: Findings) -> str:
    python, torch, triton = found.of("python"), found.of("torch"), found.of("triton")
    versions = {
        "Python": python.get("version"),
        "disttune": python.get("disttune"),
        "torch": torch.get("version"),
        "CUDA": torch.get("cuda"),
        "Triton": "not installed" if "missing" in triton else triton.get("version"),
    }
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _mpi(found: Findings, launch: Launch) -> str:
    library, started = found.of("mpi"), found.of("mpi start")
    if error := found.error("mpi"):
        return f"mpi4py can't load a library ({error})"
    if "vendor" not in library:
        return "mpi4py isn't installed" if library else ""
    parts = [f"{library['vendor']} {library['version']} through mpi4py {library['mpi4py']}", started.get("threads")]
    if launch.is_mpi and launch.world_size > 1 and started:
        parts.append("matches the launcher" if started["size"] == launch.world_size else "doesn't match the launcher")
    return ", ".join(filter(None, parts))


def _mpirun(found: Findings) -> str:
    mpirun, family = found.of("mpirun"), mpi_family(found.of("mpi").get("vendor"))
    if error := found.error("mpirun"):
        return f"the one on PATH doesn't answer ({error})"
    if "path" not in mpirun:
        return "none on PATH" if mpirun else ""
    if not mpirun["family"]:
        return f"{mpirun['path']}, of an unknown MPI"
    text = f"{mpirun['path']}, {mpirun['family']} {mpirun['version']}".rstrip()
    return f"{text}, {'matches' if family == mpirun['family'] else 'does not match'} the library" if family else text


def _back_ends(found: Findings, launch: Launch) -> str:
    def state(check: str, works: str) -> str:
        if works in found.of(check):
            return "works"
        return "fails" if found.error(check) else "isn't in this torch" if found.of(check) else "wasn't tried"

    started, mpi = found.of("mpi start"), state("mpi start", "size")
    if started and launch.is_mpi and started["size"] != launch.world_size:
        mpi = "fails"
    elif "mpi" in found.results and "vendor" not in found.of("mpi"):
        mpi = "isn't available"
    elif launch.is_mpi and not started:
        mpi = "didn't start"
    elif launch.launcher in ("torchrun", "Slurm"):
        mpi = f"isn't used under {launch.launcher}"
    nccl = "needs a GPU" if "on_host" in found.of("gpu") else state("nccl", "sum")
    return f"mpi {mpi}, gloo {state('gloo', 'sum')}, nccl {nccl}"


def _place(found: Findings) -> str:
    gpu, parts = found.of("gpu"), [found.host, counted(len(found.cores), "core")]
    if "uuid" in gpu:
        parts.append(f"cuda:{gpu['index']} of {gpu['visible']}, {gpu['name']} ({gpu['uuid'][:8]})")
    elif gpu:
        unused = f"{counted(gpu['on_host'], 'GPU')} that torch doesn't see" if gpu["on_host"] else "no GPU"
        parts += [device_model(found), unused]
    return ", ".join(parts)


def _timer(name: str, ranks: list[Findings]) -> str | None:
    readings = [found.of(name)["reading_us"] for found in ranks if found.of(name)]
    if not readings:
        return f"{name} fails" if any(found.error(name) for found in ranks) else None
    ends = dict.fromkeys(f"{reading:.0f}" for reading in (min(readings), max(readings)))
    return f"{name} reads {DELAY_US:g} us as {' to '.join(ends)}"


def _cache(found: Findings) -> list[str]:
    if not (path := found.variables.get("DISTTUNE_CACHE")):
        return ["DISTTUNE_CACHE isn't set"]
    cache = found.of("cache")
    return [f"{path}, {counted(cache['entries'], 'entry', 'entries')}"] if cache else []


def _round_trip(job: Job) -> str:
    if job.launch.world_size == 1:
        return "none with one rank: run this under your launcher to try the ranks"
    if job.round_trip_us is None:
        return "not made"
    return f"{job.round_trip_us:.0f} us over {'MPI' if job.launch.is_mpi else 'the store of torch.distributed'}"
