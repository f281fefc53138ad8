"""Building the modules of `csrc/`, and keeping the builds."""

import os
import shlex
import tempfile
from pathlib import Path

import pytest

from disttune.ops import extensions

SOURCE = """
#include <Python.h>
static PyObject *answer(PyObject *module, PyObject *nothing) { return PyLong_FromLong(ANSWER + MORE); }
static PyMethodDef functions[] = {{"answer", answer, METH_NOARGS}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tiny", .m_methods = functions};
PyMODINIT_FUNC PyInit_tiny(void) { return PyModuleDef_Init(&definition); }
"""
RECIPE = extensions.Recipe("tiny", "c", ["tiny.c", "tiny.h"], ["-DMORE=0"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "a folder; $x"
    (folder / "tmp").mkdir(parents=True)
    (folder / "tiny.c").write_text('#include "tiny.h"' + SOURCE)
    (folder / "tiny.h").write_text("#define ANSWER 1")
    (folder / "cc").write_text('echo "$@" >> "$0.log"; exec cc $CPU "$@"')
    monkeypatch.setattr(extensions, "source_path", folder.joinpath)
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "tmp"))
    monkeypatch.setenv("CC", shlex.join(["sh", str(folder / "cc")]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    yield folder
    assert not list((folder / "tmp").iterdir())


def builds(folder):
    return (folder / "cc.log").read_text().count("-shared")


def test_a_build_is_used_again_until_anything_in_it_changes(folder, monkeypatch):
    def answer_and_builds(recipe):
        return extensions.load(recipe).answer(), builds(folder)

    assert [answer_and_builds(RECIPE) for _ in range(2)] == [(1, 1), (1, 1)]
    (folder / "tiny.h").write_text("#define ANSWER 2")
    assert answer_and_builds(RECIPE) == (2, 2)
    assert answer_and_builds(RECIPE._replace(flags=["-DMORE=1"])) == (3, 3)
    assert answer_and_builds(RECIPE._replace(outside="another torch")) == (2, 4)
    monkeypatch.setenv("CPU", "-D__ANOTHER_CPU__")
    assert answer_and_builds(RECIPE) == (2, 5)


@pytest.mark.parametrize("length", [0, 20, 5000])
def test_a_damaged_build_is_replaced(folder, length):
    extensions.load(RECIPE)
    (kept,) = (folder / "cache/disttune").iterdir()
    assert str(kept) not in Path("/proc/self/maps").read_text()
    kept.write_bytes(kept.read_bytes()[:length])
    assert [extensions.load(RECIPE).answer() for _ in range(2)] == [1, 1]
    assert builds(folder) == 2


@pytest.mark.parametrize("fault", ["a file", "open to others", "another user's"])
def test_without_a_private_folder_nothing_is_kept(folder, monkeypatch, fault):
    store = folder / "cache/disttune"
    store.parent.mkdir()
    if fault == "a file":
        store.write_text("")
    else:
        store.mkdir()
        store.chmod(0o777 if fault == "open to others" else 0o700)
    if fault == "another user's":
        monkeypatch.setattr(os, "geteuid", lambda: store.stat().st_uid + 1)
    assert [extensions.load(RECIPE).answer() for _ in range(2)] == [1, 1]
    assert builds(folder) == 2
    assert not list(folder.rglob("*.so"))


def test_a_temporary_folder_that_forbids_running_code_is_not_needed(folder, monkeypatch):
    real_import = extensions._import

    def refusing(name, library):
        if library.is_relative_to(folder / "tmp"):
            raise ImportError("failed to map segment from shared object")
        return real_import(name, library)

    monkeypatch.setattr(extensions, "_import", refusing)
    assert [extensions.load(RECIPE).answer() for _ in range(2)] == [1, 1]
    assert builds(folder) == 1
    assert [path.suffix for path in (folder / "cache/disttune").iterdir()] == [".so"]

    (folder / "cache/disttune").chmod(0o777)
    with pytest.raises(extensions.BUILD_ERRORS, match="failed to map"):
        extensions.load(RECIPE)


def test_the_compiler_says_what_is_missing(folder):
    (folder / "tiny.h").write_text("#include <no_such_header.h>")
    with pytest.raises(extensions.BUILD_ERRORS, match="no_such_header"):
        extensions.load(RECIPE)
    assert not list(folder.rglob("*.so"))
