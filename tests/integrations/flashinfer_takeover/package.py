"""Finds the real FlashInfer: an installed one, or the bare wheel that the Makefile puts beside the environment."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

from disttune.integrations.flashinfer.switch import RELEASES

FOLDER = Path(sys.prefix, f"flashinfer-{RELEASES[-1]}")


def require():
    if FOLDER.is_dir() and str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    if importlib.util.find_spec("flashinfer") is None:
        pytest.skip(f"needs FlashInfer: make .venv/{FOLDER.name}", allow_module_level=True)
    os.environ.setdefault("FLASHINFER_WORKSPACE_BASE", str(FOLDER))  # or importing it writes a log in the home folder
