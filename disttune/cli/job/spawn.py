"""`-n`: starts local ranks, as torchrun would, and ends them all when one ends badly."""

import ctypes
import os
import signal
import subprocess
import sys
import time

from disttune.cli.options import TuneOptions
from disttune.cli.terminal import refuse, say
from disttune.comm.errors import name_ranks
from disttune.comm.launcher import LOOPBACK, detect_launch, free_port

_TO_END_THEMSELVES_S = 5.0
_PR_SET_PDEATHSIG = 1


def run_local_ranks(options: TuneOptions) -> int:
    flags = [flag for flag in options.flags if flag != "--"]
    command = [sys.executable, "-m", "disttune.tune", *flags, "-n", "1", "--" if options.path else "-m", options.script]
    return start_ranks([*command, *options.script_arguments], options.ranks)


def start_ranks(command: list[str], count: int) -> int:
    """Returns the job's status, once all have ended."""
    if (launch := detect_launch()).world_size > 1:
        return refuse(f"-n starts ranks itself, but {launch.launcher} has started {launch.world_size} already", 2)
    size = str(count)
    # Under a launcher that started just this process, its variables would make every rank a world of one.
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("PMI", "OMPI_", "TORCHELASTIC_"))
    }
    shared = inherited | {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(free_port()),
    }
    ranks: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    try:
        for rank in range(count):
            ranks.append(
                subprocess.Popen(
                    command,
                    env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    stdin=subprocess.DEVNULL if rank else None,
                    preexec_fn=die_with_parent if sys.platform == "linux" else None,
                )
            )
        return _supervise(ranks, signals)
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def _supervise(ranks: list[subprocess.Popen[bytes]], signals: list[int]) -> int:
    while not signals and not any(statuses := [process.poll() for process in ranks]):
        if None not in statuses:
            return 0
        time.sleep(0.02)
    failed = next((rank for rank, process in enumerate(ranks) if process.returncode), None)
    if signals or failed is None:
        status = 128 + signals[0]
        for process in ranks:
            process.send_signal(signals[0])
    elif (status := ranks[failed].returncode) < 0:
        # It couldn't tell the others. Their journals have the finished entries, for the next run.
        say(f"rank {failed} was killed by {signal.Signals(-status).name}")
        return 128 - status
    deadline = time.monotonic() + _TO_END_THEMSELVES_S
    while time.monotonic() < deadline and any(process.poll() is None for process in ranks):
        time.sleep(0.02)
    if left := [rank for rank, process in enumerate(ranks) if process.poll() is None]:
        cause = signal.Signals(signals[0]).name if signals else f"rank {failed} exited with status {status}"
        say(f"killing {name_ranks(left)}, still running {_TO_END_THEMSELVES_S:g} s after {cause}")
    return status


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
