"""Whether the check rejects right configurations of real Triton kernels, and lets wrong ones through.

Needs a GPU, fla-core 0.6.2 and the Python files of mamba-ssm 2.2.5. The jobs are tuned side by side, as disttune's
processes take turns on the GPU: first by several ranks each, to compile, and then by one, as the baseline is.
Exits with 1 if a job failed, a library's configuration was rejected, or a planted one wasn't.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from disttune.cache import Entry, describe_tactic, read_cache

ROOT = Path(__file__).resolve().parents[1]
JOBS = ROOT / "benchmarks" / "jobs"
PLANTED_JOB, PLANTS = "planted_job", 3


class Tuning:
    """One `disttune tune` of a job by the disttune in `checkout`, started at once."""

    def __init__(self, job: Path, label: str, folder: Path, checkout: Path = ROOT, ranks: int = 1) -> None:
        self.job, self.name = job, f"{job.stem}.{label}"
        self.cache, self._log = folder / f"{self.name}.json", folder / f"{self.name}.log"
        self.cache.unlink(missing_ok=True)
        command = [sys.executable, "-m", "disttune", "tune", "-n", str(ranks), "--cache", self.cache, job]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, cwd=checkout, env=variables(checkout), stdout=log, stderr=log)

    def finish(self, deadline: float) -> bool:
        """Whether it ended well. One that is stopped at the deadline has saved the entries that it finished."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._process.kill()
        if status := self._process.wait():
            print(f"{self.name} FAILED with status {status}:", *self._lines()[-15:], sep="\n    ")
        return not status

    def report(self, *, lists_all: bool) -> bool:
        """Prints what the check made of each kernel. Returns whether it rejected the planted ones, and only those."""
        entries = sorted(read_cache(self.cache), key=lambda entry: entry.key) if self.cache.exists() else []
        alarms = caught = 0
        print(f"{self.name}:")
        for entry in entries:
            evidence, rejected = entry.evidence, list(rejections(entry))
            if lists_all or rejected or not evidence.verified:
                verdict = "verified" if evidence.verified else f"UNVERIFIED: {evidence.unverified_because}"
                pick = f"{describe_tactic(entry.tactic)} of {evidence.listed}, {evidence.time_us} us"
                print(f"  {entry.key.op.rpartition('.')[2]}: {pick}, {verdict}")
            for tactic, message in rejected:
                is_planted = self.job.stem == PLANTED_JOB and "maxnreg" in tactic
                caught, alarms = caught + is_planted, alarms + (not is_planted)
                print(f"    {'rejected, as planted' if is_planted else 'REJECTED'}: {tactic}: {message}")
        for line in dict.fromkeys(line for line in self._lines() if "untuned" in line):  # those have no entry
            print(f"  UNTUNED: {line}")
        plants = PLANTS if self.job.stem == PLANTED_JOB else 0
        print(
            f"  {len({entry.key.op for entry in entries})} kernels, {len(entries)} picks, "
            f"{sum(entry.evidence.verified for entry in entries)} verified, {alarms} alarms"
            + (f", {caught} of {plants} planted configurations rejected" if plants else "")
        )
        return bool(entries) and not alarms and caught == plants

    def _lines(self) -> list[str]:
        return self._log.read_text(errors="replace").splitlines()


def rejections(entry: Entry) -> Iterator[tuple[str, str]]:
    for failure in entry.evidence.failures:
        if failure.is_rejection:
            yield describe_tactic(failure.tactic), failure.message


def variables(checkout: Path) -> dict[str, str]:
    paths = os.pathsep.join(filter(None, (str(checkout), os.environ.get("PYTHONPATH"))))
    return os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}


def compare_steady_steps(ours: Tuning, baseline: Tuning | None, deadline: float) -> bool:
    print(f"{ours.job.stem}:")
    command = [sys.executable, JOBS / "steady.py", ours.job, ours.cache, *([baseline.cache] if baseline else [])]
    timeout_s = max(deadline - time.monotonic(), 0)
    try:
        done = subprocess.run(command, env=variables(ROOT), capture_output=True, text=True, timeout=timeout_s)
    except subprocess.TimeoutExpired:
        print("  FAILED: out of time")
        return False
    errors = ["FAILED:", *done.stderr.splitlines()[-15:]] if done.returncode else []
    print("\n".join(f"  {line}" for line in (*done.stdout.splitlines(), *errors)))
    return not done.returncode


def measure(options: argparse.Namespace, folder: Path) -> bool:
    start, successes = time.monotonic(), []
    deadline = start + options.timeout
    jobs = [Path(name).resolve() if name.endswith(".py") else JOBS / f"{name}_job.py" for name in options.jobs]
    real = [job for job in jobs if job.stem != PLANTED_JOB]
    os.environ["TRITON_CACHE_DIR"] = str((options.triton_cache or folder / "triton").resolve())

    if options.ranks:
        for tuning in [Tuning(job, "compile", folder, ranks=options.ranks) for job in real]:
            successes += tuning.finish(deadline), tuning.report(lists_all=False)
        print(f"-- compiled after {time.monotonic() - start:.0f} s")

    ours = {job: Tuning(job, "tune", folder) for job in jobs}
    theirs = {job: Tuning(job, "baseline", folder, options.baseline.resolve()) for job in real if options.baseline}
    for tuning in ours.values():
        successes += tuning.finish(deadline), tuning.report(lists_all=True)
    successes += [tuning.finish(deadline) for tuning in theirs.values()]
    print(f"-- tuned after {time.monotonic() - start:.0f} s")

    if not options.no_steady:
        successes += [compare_steady_steps(ours[job], theirs.get(job), deadline) for job in real]
        print(f"-- compared after {time.monotonic() - start:.0f} s")
    return all(successes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", default=["fla", "gdn", "mamba", "planted"], help="names in benchmarks/jobs, or scripts")
    add("--baseline", type=Path, help="another checkout of disttune; without one, Triton's own tuner is the baseline")
    add("--triton-cache", type=Path, help="a folder for compiled kernels, to share between runs")
    add("--ranks", type=int, default=4, help="for each job while compiling; 0 if the kernels are compiled already")
    add("--no-steady", action="store_true", help="leave out the comparison of steady steps")
    add("--keep", type=Path, help="a folder in which to keep the caches and logs")
    add("--timeout", type=float, default=900, help="seconds for everything")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.keep or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        return int(not measure(options, folder))


if __name__ == "__main__":
    sys.exit(main())
