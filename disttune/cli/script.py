"""Running a user's script as `python script.py` would."""

import os
import runpy
import sys
import traceback

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


def run_script(path: str, arguments: list[str]) -> None:
    sys.argv = [path, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    try:
        runpy.run_path(os.path.abspath(path), run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise


def script_traceback(error: BaseException) -> str:
    """Without the frames that only lead into the script."""
    frame = error.__traceback__
    while frame is not None and frame.tb_frame.f_code.co_filename.startswith((_PACKAGE, "<frozen ", runpy.__file__)):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()
