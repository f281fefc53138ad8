"""The options of the commands that run a script."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

from disttune.cli.terminal import UsageError
from disttune.comm.bootstrap import BACKENDS
from disttune.comm.communicator import DEFAULT_TIMEOUT_S


@dataclass(frozen=True)
class ScriptOptions:
    script: str
    script_arguments: list[str]
    flags: list[str]  # as they were typed
    cache: str
    triton: bool


@dataclass(frozen=True)
class RunOptions(ScriptOptions):
    strict: bool


@dataclass(frozen=True)
class TuneOptions(ScriptOptions):
    strategy: str
    budget: float | None
    tp: int | None
    pp: int
    timeout: float
    backend: str | None
    isolate: float | None
    skip: list[str]
    retune: bool
    quiet: bool
    ranks: int


Options = TypeVar("Options", bound=ScriptOptions)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def parse_tune_options(arguments: Sequence[str], prog: str) -> TuneOptions:
    parser = _script_parser(
        prog, "Run a script on every rank, tune the ops that it calls, and save the picks in one file."
    )
    add = parser.add_argument
    strategies = ("parallel", "merge", "broadcast", "independent")
    count, seconds = number(int, 1), number(float, 1e-3)
    add("--strategy", type=str.lower, choices=strategies, default="parallel", help="default: %(default)s")
    add("--budget", metavar="SECONDS", type=number(float, 0), help="stop tuning after this long; a rerun goes on")
    add("--tp", metavar="N", type=count, help="ranks in a tensor-parallel group (default: all of a stage)")
    add("--pp", metavar="N", type=count, default=1, help="pipeline stages (default: 1)")
    add("--timeout", metavar="SECONDS", type=seconds, default=DEFAULT_TIMEOUT_S, help="for a rank (default: 600)")
    add("--isolate", metavar="SECONDS", type=seconds, help="run candidates in a worker, with this limit on a launch")
    add("--backend", choices=BACKENDS, help="how the ranks talk (default: as the launcher suggests)")
    add("--skip", metavar="OP", action="append", default=[], help="don't tune this op; may be repeated")
    add("--retune", action="store_true", help="tune again what the cache has already")
    add("--quiet", action="store_true", help="show only warnings and errors")
    add("-n", dest="ranks", metavar="RANKS", type=count, default=1, help="start this many local ranks")
    return _parse(parser, arguments, TuneOptions)


def parse_run_options(arguments: Sequence[str], prog: str) -> RunOptions:
    parser = _script_parser(prog, "Run a script with the picks of a cache file, and tune nothing.")
    parser.add_argument("--strict", action="store_true", help="fail on a call that the cache has no pick for")
    return _parse(parser, arguments, RunOptions)


def _script_parser(prog: str, description: str) -> Parser:
    usage = "%(prog)s [options] script.py [its arguments]"
    parser = Parser(prog=prog, usage=usage, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--cache", metavar="PATH", default="disttune-cache.json", help="the cache file (default: %(default)s)")
    add("--no-triton", dest="triton", action="store_false", help="leave @triton.autotune kernels to Triton")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _parse(parser: Parser, arguments: Sequence[str], kind: type[Options]) -> Options:
    parsed = vars(parser.parse_args(arguments))
    command = parsed.pop("command")
    flags = list(arguments[: len(arguments) - len(command)])
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        parser.error("no script to run")
    options = kind(command[0], command[1:], flags, **parsed)
    _check_paths(options)
    return options


def _check_paths(options: ScriptOptions) -> None:
    if not os.path.exists(options.script):
        raise UsageError(f"{options.script}: no such script")
    if os.path.isdir(options.script):
        raise UsageError(f"{options.script}: is a folder, not a script")
    if not os.access(options.script, os.R_OK):
        raise UsageError(f"{options.script}: the script can't be read")
    is_script = os.path.exists(options.cache) and os.path.samefile(options.cache, options.script)
    if not options.cache or options.cache.endswith(".py") or is_script:
        raise UsageError(f"--cache needs the path of a JSON file, not {options.cache!r}")


def number(kind: Callable[[str], float], least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < math.inf:
            raise argparse.ArgumentTypeError(
                f"{text!r} isn't {'an int' if kind is int else 'a number'} from {least} up"
            )
        return value

    return parse
