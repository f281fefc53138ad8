"""These tests run in Triton's interpreter, which must be chosen before Triton is imported, or on a GPU."""

import dataclasses
import importlib.util
from unittest import mock

import pytest

from disttune.integrations.triton import install, uninstall
from tests.tuner.conftest import fresh_tuner, path, scripted  # noqa: F401

if importlib.util.find_spec("triton") is None:
    pytest.skip("needs the triton extra", allow_module_level=True)


@pytest.fixture(autouse=True)
def _no_overflow_checks():
    """The interpreter spends a quarter of its time on these, and drops their results unless it is debugging."""
    from triton.runtime.interpreter import interpreter_builder as builder

    with mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)):
        yield


@pytest.fixture
def taken_over(scripted):  # noqa: F811
    install()
    yield
    uninstall()
