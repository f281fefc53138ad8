"""These tests use a GPU if there is one, and the stand-in otherwise."""

import os
import shutil

import pytest
import torch

from tests import stand_in_gpu
from tests.tuner.conftest import fresh_tuner  # noqa: F401

pytest.importorskip("triton")


@pytest.fixture(scope="session")
def driver_variables(tmp_path_factory):
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("needs Triton's compiler: unset TRITON_INTERPRET")
    if torch.cuda.is_available():
        return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}  # jobs see none by default
    if not shutil.which("gcc"):
        pytest.skip("the stand-in GPU needs gcc")
    return stand_in_gpu.build(tmp_path_factory.mktemp("libcuda"))


def pytest_itemcollected(item):
    if torch.cuda.is_available():
        item.add_marker(pytest.mark.gpu)
