"""The options of the commands that run a script."""

import argparse
import importlib.machinery
import importlib.util
import math
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from disttune.cli.terminal import UsageError, did_you_mean
from disttune.comm.bootstrap import BACKENDS
from disttune.comm.communicator import DEFAULT_TIMEOUT_S

DEFAULT_CACHE = "disttune-cache.json"


@dataclass(frozen=True)
class ScriptOptions:
    script: str  # as it was typed: a path, a command on PATH, or a module
    script_arguments: list[str]
    flags: list[str]  # as they were typed
    path: str | None  # None for a module
    misplaced: list[str]  # the command's options that are only among the script's arguments
    cache: str
    kernels: str | None
    triton: bool
    flashinfer: bool
    gpus: str | None


@dataclass(frozen=True)
class RunOptions(ScriptOptions):
    strict: bool
    miss_log: str | None


@dataclass(frozen=True)
class TuneOptions(ScriptOptions):
    strategy: str
    budget: float | None
    max_trials: int | None
    tp: int | None
    pp: int
    timeout: float
    backend: str | None
    isolate: float | None
    skip: list[str]
    misses: list[str]
    retune: bool
    check_all: bool
    quiet: bool
    all_output: bool
    ranks: int


Options = TypeVar("Options", bound=ScriptOptions)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        self.options: dict[str, argparse.Action] = {}
        super().__init__(**settings)

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        action = super().add_argument(*names, **settings)
        self.options |= dict.fromkeys(action.option_strings, action)
        return action

    def add_cache(self) -> None:
        self.add_argument("cache", metavar="CACHE", nargs="?", default=DEFAULT_CACHE, help="default: %(default)s")

    def error(self, message: str) -> NoReturn:
        hint = ""
        if unknown := re.match(r"unrecognized arguments:.*? (-[^ =]+)", message):
            hint = did_you_mean(unknown[1], self.options)
        elif invalid := re.match(r"argument (\S+): invalid choice: '(.*?)'", message):
            hint = did_you_mean(invalid[2], list(getattr(self.options.get(invalid[1]), "choices", ())))
        raise UsageError(f"{message}{hint} (see {self.prog} --help)")


def parse_tune_options(arguments: Sequence[str], prog: str) -> TuneOptions:
    parser = _script_parser(
        prog, "Run a script on every rank, tune the ops that it calls, and save the picks in one file."
    )
    add = parser.add_argument
    strategies = ("parallel", "merge", "broadcast", "independent")
    count, seconds = number(int, 1), number(float, 1e-3)
    add("--strategy", type=str.lower, choices=strategies, default="parallel", help="default: %(default)s")
    add("--budget", metavar="SECONDS", type=number(float, 0), help="stop tuning after this long; a rerun goes on")
    add("--max-trials", metavar="N", type=count, help="try at most this many candidates of each op")
    add("--tp", metavar="N", type=count, help="ranks in a tensor-parallel group (default: all of a stage)")
    add("--pp", metavar="N", type=count, default=1, help="pipeline stages (default: 1)")
    add("--timeout", metavar="SECONDS", type=seconds, default=DEFAULT_TIMEOUT_S, help="for a rank (default: 600)")
    add("--isolate", metavar="SECONDS", type=seconds, help="run candidates in a worker, with this limit on a launch")
    add("--backend", choices=BACKENDS, help="how the ranks talk (default: as the launcher suggests)")
    add("--skip", metavar="OP", action="append", default=[], help="don't tune this op; may be repeated")
    add("--kernels", metavar="DIR", type=_folder, help="store the compiled Triton kernels that serving needs here")
    add("--misses", metavar="FILE", type=_log, action="append", default=[], help="also tune this miss log's buckets")
    add("--check-all", action="store_true", help="compare every tactic with the default, and fail if one is wrong")
    add("--retune", action="store_true", help="tune again what the cache has already")
    add("--quiet", action="store_true", help="show only warnings and errors")
    add("--all-output", action="store_true", help="show what the script prints on every rank, not only on rank 0")
    add("-n", dest="ranks", metavar="RANKS", type=count, default=1, help="start this many local ranks")
    return _parse(parser, arguments, TuneOptions)


def parse_run_options(arguments: Sequence[str], prog: str) -> RunOptions:
    parser = _script_parser(prog, "Run a script with the picks of a cache file, and tune nothing.")
    parser.add_argument("--strict", action="store_true", help="fail on a call that the cache has no pick for")
    parser.add_argument("--kernels", metavar="DIR", type=_folder, help="load compiled kernels that tune stored here")
    parser.add_argument("--miss-log", metavar="FILE", type=_log, help="append the misses here, for tune --misses")
    return _parse(parser, arguments, RunOptions)


def _script_parser(prog: str, description: str) -> Parser:
    usage = "%(prog)s [options] (script.py | -m package.module | command) [its arguments]"
    parser = Parser(prog=prog, usage=usage, description=description, allow_abbrev=False)
    add = parser.add_argument
    add("--cache", metavar="PATH", default=DEFAULT_CACHE, help="the cache file (default: %(default)s)")
    add("--no-triton", dest="triton", action="store_false", help="leave @triton.autotune kernels to Triton")
    add("--no-flashinfer", dest="flashinfer", action="store_false", help="leave FlashInfer's ops to its own tuner")
    add("--gpus", choices=("own", "all"), help="which of its host's GPUs a rank sees (default: as the script suggests)")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run this module, as python -m does")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _parse(parser: Parser, arguments: Sequence[str], kind: type[Options]) -> Options:
    parsed = vars(parser.parse_args(arguments))
    module, command = parsed.pop("module"), parsed.pop("command")
    command = [*(module or ()), *command]  # argparse ends the first at a "--"
    flags = list(arguments[: len(arguments) - len(command) - (module is not None)])
    if module is None and command[:1] == ["--"]:
        command = command[1:]
    if not command:
        parser.error("no script to run" if module is None else "-m needs the name of a module")
    # Only the package is looked for, since going further would run the program's code.
    if module is not None and not ((package := command[0].partition(".")[0]) and find_package(package)):
        raise UsageError(f"{command[0]}: no such module")
    path = _find_script(command[0]) if module is None else None
    cache = parsed["cache"]
    if not cache or cache.endswith(".py") or (path and os.path.exists(cache) and os.path.samefile(cache, path)):
        raise UsageError(f"--cache needs the path of a JSON file, not {cache!r}")
    before, after = ([word.partition("=")[0] for word in words] for words in (flags, command[1:]))
    ours = parser.options.keys() - {*before, "-m", "-h", "--help"}
    misplaced = [word for word in dict.fromkeys(after[: [*after, "--"].index("--")]) if word in ours]
    return kind(command[0], command[1:], flags, path, misplaced, **parsed)


def _folder(text: str) -> str:
    """Absolute, since the script may change its directory."""
    if not text or text.endswith(".py"):
        raise argparse.ArgumentTypeError(f"needs the path of a folder, not {text!r}")
    return os.path.abspath(os.path.expanduser(text))


def _log(text: str) -> str:
    if not text or text.endswith(".py"):
        raise argparse.ArgumentTypeError(f"needs the path of a miss log, not {text!r}")
    return text


def _find_script(name: str) -> str:
    path = name if os.path.isfile(name) else shutil.which(name) or name
    if not os.path.exists(path):
        raise UsageError(f"{name}: no such script")
    if os.path.isdir(path):
        raise UsageError(f"{name}: is a folder, not a script")
    if not os.access(path, os.R_OK):
        raise UsageError(f"{name}: the script can't be read")
    if path != name:
        with open(path, "rb") as file:
            first, second = file.readline(4096), file.readline(4096)
        # pip names an interpreter whose path is long or has spaces in a second line, which sh runs.
        if not first.startswith(b"#!") or (b"python" not in first and not second.startswith(b"'''exec'")):
            raise UsageError(f"{path}: isn't a Python script. Name the script itself, or a module after -m")
    return path


def find_package(name: str) -> importlib.machinery.ModuleSpec | None:
    """A top-level module, where `python -m` would find it."""
    return importlib.machinery.PathFinder.find_spec(name, [os.getcwd()]) or importlib.util.find_spec(name)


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
