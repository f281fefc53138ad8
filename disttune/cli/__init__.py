"""The command line. Parsing and `--help` don't import torch."""

import importlib
import signal
import sys
from collections.abc import Callable, Sequence

from disttune.cache import CacheError
from disttune.cli.options import parse_run_options, parse_tune_options
from disttune.cli.terminal import UsageError, did_you_mean, refuse

_USAGE = """usage: disttune COMMAND [options] ...

  tune    run a script on every rank, and tune its ops
  run     run a script with the picks of a cache file, and list its misses
  moe     tune the fused-MoE kernel of vLLM or SGLang for a model, and write its table
  show    list the picks of a cache file
  report  write a cache file's picks, ranks and failures as one HTML page
  diff    compare two cache files
  merge   join cache files
  pin     force a tactic for an op, or for one bucket
  export  print an op's picks as a JSON table, or as triton.Configs
  doctor  check the launcher, MPI, GPUs and timers, and say what to fix

disttune COMMAND --help lists a command's options, and disttune --version prints the version."""


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> int:
    command, *arguments = list(sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help"):
        print(_USAGE)
        return 0
    # `python -m disttune.tune --version` comes with its command.
    if command == "--version" or (command in _COMMANDS and arguments == ["--version"]):
        print(f"disttune {_version()}")
        return 0
    try:
        if command not in _COMMANDS:
            hint = did_you_mean(command, [*_COMMANDS, "--help", "--version"])
            hint = f". Did you mean disttune tune {command}?" if command.endswith(".py") else hint
            problem = f"unknown command {command!r}{hint}" if command else "no command"
            raise UsageError(f"{problem} (see disttune --help)")
        return _COMMANDS[command](arguments, prog or f"disttune {command}")
    except (UsageError, CacheError) as error:
        return refuse(str(error), status=2)


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("disttune")
    except metadata.PackageNotFoundError:
        return "(not installed, so it has no version)"


def _tune(arguments: list[str], prog: str) -> int:
    options = parse_tune_options(arguments, prog)
    if options.ranks > 1:
        from disttune.cli.job.spawn import run_local_ranks

        return run_local_ranks(options)
    # Until the ranks have met there is nothing to save, and Ctrl-C would only print a traceback for each.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from disttune.cli.job.tune import tune

    return tune(options)


def _run(arguments: list[str], prog: str) -> int:
    options = parse_run_options(arguments, prog)
    from disttune.cli.job.run import run

    return run(options)


def _in_module(name: str) -> Callable[[list[str], str], int]:
    return lambda arguments, prog: importlib.import_module(f"disttune.cli.{name}").main(arguments, prog)


_COMMANDS = {
    "tune": _tune,
    "run": _run,
    "moe": _in_module("moe"),
    "show": _in_module("files.show"),
    "report": _in_module("report.command"),
    "diff": _in_module("files.diff"),
    "merge": _in_module("files.merge"),
    "pin": _in_module("files.pin"),
    "export": _in_module("files.export"),
    "doctor": _in_module("doctor.command"),
}
