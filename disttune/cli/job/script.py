"""Running a user's script as `python script.py` or `python -m module` would."""

import atexit
import contextlib
import os
import runpy
import sys
import threading
import traceback
import types
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NoReturn

import disttune
from disttune.cli.options import ScriptOptions, find_package

_LEAD_IN = os.path.dirname(disttune.__file__) + os.sep, contextlib.__file__, runpy.run_module.__code__.co_filename


def run_script(options: ScriptOptions) -> None:
    # Not runpy's public calls, which take `__main__` away while the script's threads and exit hooks need it.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = [options.path or "-m", *options.script_arguments]
    if not sys.flags.safe_path:  # in place of the folder that Python added for the command
        sys.path[0] = os.path.dirname(os.path.realpath(options.path)) if options.path else os.getcwd()
    process, error = os.getpid(), None
    try:
        if options.path is None:
            runpy._run_module_as_main(options.script)  # type: ignore[attr-defined]
        else:
            main.__file__ = os.path.abspath(options.path)
            exec(compile(Path(options.path).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))
    except BaseException as raised:
        if not isinstance(raised, SystemExit) or raised.code not in (None, 0):
            error = raised
    if os.getpid() != process:
        _end_forked_child(error)
    if error is not None:
        raise error


def source_of(options: ScriptOptions) -> str:
    """The text of the file that will run as `__main__`, if it can be found without importing anything."""
    path = options.path
    if path is None:
        first, *rest = options.script.split(".")
        spec = find_package(first)
        for part in (*rest, "__main__"):
            if spec is not None and spec.submodule_search_locations is not None:
                spec = PathFinder.find_spec(part, spec.submodule_search_locations)
        path = spec.origin if spec else None
    return Path(path).read_text(errors="replace") if path and os.path.isfile(path) else ""


def await_threads() -> None:
    """As Python does when a script ends. Joining them wouldn't do: a thread pool's wait for this call to stop them."""
    threading._shutdown()  # type: ignore[attr-defined]


def await_workers() -> None:
    """As Python does when a script ends. The exit hooks come too, since they are how an engine stops its workers."""
    await_threads()
    atexit._run_exitfuncs()


def script_traceback(error: BaseException) -> str:
    """Without the frames that only lead into the script."""
    frame = error.__traceback__
    while frame is not None and frame.tb_frame.f_code.co_filename.startswith(_LEAD_IN):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # the script may have closed or replaced it
            stream.flush()


def _end_forked_child(error: BaseException | None) -> NoReturn:
    """It isn't a rank, so it must neither go on with the command nor finalize its parent's MPI."""
    status = 0 if error is None else 1
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        status = error.code % 256
    elif error is not None:
        print(error.code if isinstance(error, SystemExit) else script_traceback(error), file=sys.stderr)
    flush_streams()
    os._exit(status)
