"""The command line. Parsing and `--help` don't import torch."""

import signal
import sys
from collections.abc import Sequence

from disttune.cli.options import parse_run_options, parse_tune_options
from disttune.cli.terminal import UsageError, refuse

_USAGE = """usage: disttune COMMAND [options] script.py [its arguments]

  tune  run a script on every rank, and tune its ops
  run   run a script with the picks of a cache file, and tune nothing

disttune COMMAND --help lists a command's options."""


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    command, *arguments = list(sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help"):
        print(_USAGE)
        return 0
    try:
        if command not in _COMMANDS:
            raise UsageError(f"{f'unknown command {command!r}' if command else 'no command'}: see disttune --help")
        return _COMMANDS[command](arguments, prog or f"disttune {command}")
    except UsageError as error:
        return refuse(str(error), status=2)


def _tune(arguments: list[str], prog: str) -> int:
    options = parse_tune_options(arguments, prog)
    if options.ranks > 1:
        from disttune.cli.spawn import run_local_ranks

        return run_local_ranks(options)
    # Until the ranks have met there is nothing to save, and Ctrl-C would only print a traceback for each.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from disttune.cli.tune_command import tune

    return tune(options)


def _run(arguments: list[str], prog: str) -> int:
    options = parse_run_options(arguments, prog)
    from disttune.cli.run_command import run

    return run(options)


_COMMANDS = {"tune": _tune, "run": _run}
