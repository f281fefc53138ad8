"""The package as its users get it: built from the tracked files alone, and used far from the checkout."""

import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from tests.launch.jobs import ROOT, run

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")

SCRIPT = """
import pathlib
import torch
import disttune
from disttune.ops import linear

linear(torch.ones(1, 8), torch.ones(8, 8))
pathlib.Path("imported").write_text(disttune.__file__)
"""
WHERE = """
def where():
    return type(disttune.init()).__name__, "installed/disttune" in disttune.__file__

def test_where(rank_pool):
    assert rank_pool.run(where) == [("MPIDist", True)] * 2
"""


@pytest.fixture
def source(tmp_path):
    source = tmp_path / "source"
    for name in run(["git", "ls-files", "-z"]).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    return source


def kernel_sources(parent):
    return {path.name: path.read_bytes() for path in (parent / "csrc").glob("*.[ch]*")}


def install_and_tune(requirement, folder, command):
    target, work = folder / "installed", folder / "work"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    run([sys.executable, "-m", "pip", "install", *offline, "--target", target, requirement], folder, PYTHONPATH="")
    assert kernel_sources(target / "disttune") == kernel_sources(ROOT) != {}
    assert (target / "disttune/py.typed").is_file()
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"bin", "disttune"}

    work.mkdir()
    (work / "script.py").write_text(SCRIPT)
    run([*command, "script.py"], work, PYTHONPATH=target)
    assert Path((work / "imported").read_text()).is_relative_to(target)
    assert "disttune::linear" in (work / "disttune-cache.json").read_text()

    report = [sys.executable, target / "bin/disttune", "report", "disttune-cache.json", "-o", "report.html"]
    run(report, work, PYTHONPATH=target)
    assert "disttune::linear" in (work / "report.html").read_text(encoding="utf-8")


def test_from_a_wheel(source, tmp_path):
    # This builds the wheel from the sdist, so a file that the sdist lacks is missing from both.
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source], tmp_path, PYTHONPATH="")
    (sdist,), (wheel,) = tmp_path.glob("dist/*.tar.gz"), tmp_path.glob("dist/*.whl")
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("/LICENSE") for name in archive.getnames())
    install_and_tune(wheel, tmp_path, [sys.executable, tmp_path / "installed/bin/disttune", "tune"])

    # The manual's example, with only the wheel's entry point to load the plugin.
    project = tmp_path / "project"
    (project / "tests").mkdir(parents=True)
    example = re.search(r"```python\n(# test_project.py\n.*?)```", (ROOT / "docs/writing-ops.md").read_text(), re.S)[1]
    (project / "tests/test_project.py").write_text(example + WHERE)
    options = ["--strict-markers", "--import-mode=importlib", "-W", "error"]
    assert " 4 passed" in run([sys.executable, "-m", "pytest", *options], project, PYTHONPATH=tmp_path / "installed")


def test_from_a_git_url(source, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy the tracked files"]):
        run([*git, *step], source, GIT_CONFIG_GLOBAL="/dev/null", GIT_CONFIG_NOSYSTEM=1)
    install_and_tune(f"git+{source.as_uri()}", tmp_path, [sys.executable, "-m", "disttune.tune"])
