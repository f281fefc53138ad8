"""The public names' docstrings name their arguments, and their examples run with `torch` and `disttune` imported."""

import doctest
import inspect
import re

import pytest
import torch

import disttune
import disttune.integrations.triton
from disttune.integrations.triton import switch
from disttune.serving.profiling_cache import ProfilingCache
from tests.tuner.conftest import fresh_tuner  # noqa: F401

PUBLIC = {
    name: getattr(module, name)
    for module in (disttune, disttune.ops, disttune.testing, disttune.integrations.triton)
    for name in module.__all__
} | {"ProfilingCache": ProfilingCache}  # users reach it as `AutoTuner.profiling_cache`
MEMBERS = {
    f"{owner}.{name}": getattr(cls, name)
    for owner, cls in PUBLIC.items()
    if inspect.isclass(cls)
    for name, member in vars(cls).items()
    if inspect.isfunction(member) or isinstance(member, classmethod | property)
    if not name.startswith("_") and name not in getattr(cls, "__dataclass_fields__", ())
}
DOCUMENTED = PUBLIC | MEMBERS
ERRORS = {name for name, value in PUBLIC.items() if inspect.isclass(value) and issubclass(value, Exception)}
NEVER_CONSTRUCTED_BY_USERS = {"Communicator", "DistributedTuningStrategy", "ProfilingCache", *ERRORS}


def examples_of(name):
    return doctest.DocTestParser().get_examples(DOCUMENTED[name].__doc__ or "")


def arguments_of(name):
    value = DOCUMENTED[name]
    if name in NEVER_CONSTRUCTED_BY_USERS or isinstance(value, property):
        return []
    names = getattr(value, "__dataclass_fields__", None) or inspect.signature(value).parameters
    return [argument for argument in names if argument != "self"]


@pytest.fixture
def fresh_process(fresh_tuner, tmp_path, monkeypatch):  # noqa: F811
    """An empty folder to work in. What `init`, `tune_module` and `install` do to the process is undone afterwards."""
    monkeypatch.chdir(tmp_path)
    for variable, value in {"GLOO_SOCKET_IFNAME": "lo", "HYDRA_IFACE": "lo", "UCX_TLS": "self,sm"}.items():
        monkeypatch.setenv(variable, value)  # two examples start gloo and MPI, which must stay on loopback
    monkeypatch.setattr("disttune.tuner.fronts._communicator", None)
    monkeypatch.setattr(torch.nn.Linear, "forward", torch.nn.Linear.forward)
    was_on = switch.is_on
    yield
    switch.uninstall()
    switch.is_on = was_on
    switch.stand_by()


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_names_every_argument(name):
    """Either at the start of a line of its own, or in backticks in a sentence."""
    text = DOCUMENTED[name].__doc__
    assert text
    prose = text.partition(">>>")[0]
    assert [arg for arg in arguments_of(name) if not re.search(rf"^ +\**{arg}: |`{arg}`", prose, re.MULTILINE)] == []


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in ERRORS])
def test_a_public_function_or_class_has_an_example(name):
    assert examples_of(name)


@pytest.mark.parametrize("name", [name for name in DOCUMENTED if examples_of(name)])
def test_an_example_prints_what_it_shows(name, fresh_process):
    names = {"__name__": "example", "torch": torch, "disttune": disttune}
    example = doctest.DocTest(examples_of(name), names, name, filename=None, lineno=None, docstring=None)
    report = []
    result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert result.failed == 0, "".join(report)
