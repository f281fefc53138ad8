"""The command line. Parsing and `--help` don't import torch."""

import signal
import sys
from collections.abc import Sequence

from disttune.cli.options import parse_tune_options
from disttune.cli.terminal import UsageError, refuse

_USAGE = (
    "usage: disttune tune [options] script.py [its arguments]\n\n  tune  run a script on every rank, and tune its ops"
)


def main(argv: Sequence[str] | None = None, prog: str = "disttune tune") -> int:
    command, *arguments = list(sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help"):
        print(_USAGE)
        return 0
    try:
        if command != "tune":
            raise UsageError(f"{f'unknown command {command!r}' if command else 'no command'}: see disttune --help")
        options = parse_tune_options(arguments, prog)
    except UsageError as error:
        return refuse(str(error), status=2)
    if options.ranks > 1:
        from disttune.cli.spawn import run_local_ranks

        return run_local_ranks(options)
    # Until the ranks have met there is nothing to save, and Ctrl-C would only print a traceback for each.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from disttune.cli.tune_command import tune

    return tune(options)
