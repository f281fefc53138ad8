"""These tests run in Triton's interpreter, which must be chosen before Triton is imported, or on a GPU."""

import os

import pytest
import torch

from disttune.integrations.triton import install, uninstall
from tests.tuner.conftest import fresh_tuner, path, scripted  # noqa: F401

collect_ignore_glob = [] if os.environ.get("TRITON_INTERPRET") == "1" or torch.cuda.is_available() else ["test_*"]


@pytest.fixture
def taken_over(scripted):  # noqa: F811
    install()
    yield
    uninstall()
