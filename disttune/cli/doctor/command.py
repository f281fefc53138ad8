"""`doctor`: its options."""

import signal

from disttune.cli.doctor.driver import Doctor
from disttune.cli.doctor.findings import Problem
from disttune.cli.options import Parser, number
from disttune.comm import DistributedError
from disttune.comm.launcher import Launch, detect_launch
from disttune.log import logger

_LONGEST_TIMEOUT_S = 86_400.0  # the system's timers overflow long before a float does


def main(arguments: list[str], prog: str) -> int:
    parser = Parser(
        prog=prog,
        description="Check the launcher, MPI, GPUs and timers, and say what to fix. Run it alone, or as your job is "
        "run: mpirun -n 8 python -m disttune doctor. The exit status is 1 if there are problems.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=number(float, 0.1), default=30.0, help="for a rank (default: 30)"
    )
    timeout_s = min(parser.parse_args(arguments).timeout, _LONGEST_TIMEOUT_S)
    # There is nothing to save, and Python's own handler doesn't run inside MPI.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    was_disabled, logger.disabled = logger.disabled, True  # the report says it all, and once
    try:
        return _diagnose(timeout_s)
    finally:
        logger.disabled = was_disabled
        signal.signal(signal.SIGINT, handler)


def _diagnose(timeout_s: float) -> int:
    try:
        launch = detect_launch()
    except DistributedError as error:
        fix = "Unset the variable if it is left over from another job, or let the launcher set it."
        return Doctor(Launch("unknown"), timeout_s, Problem(str(error), fix)).run()
    return Doctor(launch, timeout_s).run()
