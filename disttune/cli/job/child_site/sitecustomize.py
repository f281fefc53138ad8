"""Imports disttune in a child that might never do so, and makes way for the `sitecustomize` that this one hides."""

import importlib.util
import json
import os
import sys

_FOLDER = os.path.dirname(__file__)


def _run_hidden() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = ours


def _import_disttune() -> None:
    """The command's own copy, which may be found only by a path that the child doesn't have yet."""
    # Another installation of Python may lack what disttune needs.
    if json.loads(os.environ.get("DISTTUNE_JOB", "{}")).get("prefix") != sys.prefix or "disttune" in sys.modules:
        return
    path = os.path.normpath(os.path.join(_FOLDER, "..", "..", "..", "__init__.py"))
    spec = importlib.util.spec_from_file_location("disttune", path)
    assert spec is not None and spec.loader is not None
    sys.modules["disttune"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["disttune"])


if __name__ == "sitecustomize":
    try:
        _run_hidden()
    finally:
        _import_disttune()
