"""The folder by itself: damage, writers that race or are killed, and what may be removed."""

import fcntl
import itertools
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest

import disttune
from disttune.kernels import KernelFolder, Pick
from disttune.kernels import folder as folder_module
from disttune.kernels.claims import Claim, Source
from disttune.kernels.folder import DamageError
from disttune.triton_internals.cache_manager import Binary, Definition
from tests.tuner.conftest import fresh_tuner  # noqa: F401

FORK = multiprocessing.get_context("fork")
OLD = Claim("stack", None, "cache.json", Pick("entry", "old", 1))
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def binary(key="key", maker=b"a"):
    return Binary(key, "k.json", {"k.cubin": b"code of " + maker, "k.json": b"metadata of " + maker}, {})


def read(folder, key="key"):
    paths = folder.find(key, "k.json")
    return paths and {name: Path(path).read_bytes() for name, path in paths.items()}


def prune(folder, now, cache="cache.json", is_our_stack=True):
    picks = {now.entry: now} if now else {}
    folder.prune(lambda claim: claim.has_ended(cache, picks, is_our_stack=is_our_stack))


@pytest.fixture
def folder(tmp_path):
    (folder := KernelFolder(tmp_path / "kernels")).path.mkdir()
    return folder


def test_any_change_to_a_file_is_noticed_and_repaired(folder):
    folder.add(binary(), OLD)
    for path in [path for path in folder.path.glob("*/*") if path.suffix != ".claim"]:
        for data in (b"", b"[]", b"{}", b"[" * 100_000, b"\xff", path.read_bytes()[:-1]):
            path.write_bytes(data)
            with pytest.raises(DamageError, match="is damaged"):
                read(folder)
            folder.add(binary(), OLD)
            assert read(folder) == binary().files


def test_a_missing_file_a_lost_line_and_another_binarys_files_are_damage(folder):
    folder.add(binary(), OLD)
    (place,) = folder.path.glob("k-*")
    folder.add(binary("other"), OLD)
    (other,) = set(folder.path.glob("k-*")) - {place}
    shutil.copytree(place, other, dirs_exist_ok=True)
    with pytest.raises(DamageError, match="is damaged"):
        read(folder, "other")
    next(place.glob("*.cubin")).unlink()
    with pytest.raises(DamageError, match="can't be read"):
        read(folder)
    manifest = json.loads((place / "manifest.json").read_text())
    del manifest["files"]["k.cubin"]
    (place / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DamageError, match="is damaged"):
        read(folder)


def test_writers_with_different_bytes_for_one_key_never_mix_them_and_a_pruner_takes_none(folder):
    keys, makers, start = [str(n) for n in range(40)], [b"a", b"b", b"c"], FORK.Barrier(4)
    for key in keys[::2]:
        folder.add(binary(key), OLD)

    def write(maker):
        start.wait()
        for key in keys:
            folder.add(binary(key, maker), Claim())
            assert read(folder, key) in [binary(key, each).files for each in makers]

    writers = [FORK.Process(target=write, args=(maker,)) for maker in makers]
    for writer in writers:
        writer.start()
    start.wait()
    prune(folder, Pick("entry", "new", 2))
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0] * 3
    assert all(read(folder, key) for key in keys)


@pytest.mark.parametrize("step", ["replace", "unlink"], ids=["adding", "removing"])
def test_a_kill_at_any_step_leaves_a_binary_whole_or_absent(folder, step):
    def work(steps):
        def then_die(*args, original=getattr(os, step), **kwargs):  # noqa: B008
            if next(steps, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*args, **kwargs)

        setattr(os, step, then_die)
        folder.add(binary(), OLD) if step == "replace" else prune(folder, Pick("entry", "new", 2))

    folder.add(binary("finished"), Claim())
    for count in itertools.count():
        if step == "unlink":
            folder.add(binary(), OLD)
        (process := FORK.Process(target=work, args=(iter(range(count)),))).start()
        process.join()
        assert read(folder) in (None, binary().files) and read(folder, "finished")
        if process.exitcode != -signal.SIGKILL:
            break
    assert (process.exitcode, count) == (0, 5 if step == "unlink" else 4)
    assert read(folder) == (binary().files if step == "replace" else None)


@pytest.mark.parametrize(
    ("now", "cache", "is_kept"),
    [
        (Pick("entry", "new", 2), "cache.json", False),
        (Pick("entry", "old", 2), "cache.json", True),
        (Pick("entry", "new", 0), "cache.json", True),
        (Pick("entry", "new", 2), "other.json", True),
        (None, "cache.json", True),
    ],
    ids=["replaced", "confirmed", "not saved yet", "in another cache", "unknown"],
)
def test_a_picks_kernel_goes_only_when_its_own_cache_has_a_newer_pick(folder, now, cache, is_kept):
    folder.add(binary(), OLD)
    folder.add(binary("also launched"), OLD)
    folder.add(binary("also launched"), Claim())
    prune(folder, now, cache)
    assert bool(read(folder)) == is_kept and read(folder, "also launched")
    assert len(list(folder.path.glob("k-*"))) == 1 + is_kept


@pytest.mark.parametrize(
    ("text", "is_our_stack", "is_kept"),
    [
        ("import x\ndef k():\n    pass", True, True),
        ("import y\ndef k():\n    pass\n\nmore = 1\n", True, True),
        ("import x\ndef k():\n    return\n", True, False),
        ("def k():\n    pass\n", True, False),
        ("def k():\n    pass\n", False, True),
        (None, True, True),
    ],
    ids=["same", "edited elsewhere", "edited", "on another line", "on another stack", "no file"],
)
def test_a_kernel_goes_when_its_definition_has_changed(folder, tmp_path, text, is_our_stack, is_kept):
    path = tmp_path / "module.py"
    folder.add(binary(), Claim("stack", Source.of(Definition(str(path), 2, "def k():\n    pass\n"))))
    if text is not None:
        path.write_text(text)
    prune(folder, None, is_our_stack=is_our_stack)
    assert bool(read(folder)) == is_kept


def test_text_that_was_never_in_its_file_does_not_count_as_edited(tmp_path):
    (path := tmp_path / "generator.py").write_text("exec(text)\n")
    assert Source.of(Definition(str(path), 1, "def k():\n    pass\n")) is None


def test_nothing_is_removed_through_a_link_or_without_the_lock(folder, tmp_path, monkeypatch):
    (other := KernelFolder(tmp_path / "other")).add(binary("linked"), OLD)
    (place,) = other.path.glob("k-*")
    (folder.path / place.name).symlink_to(place)
    prune(folder, Pick("entry", "new", 2))
    assert read(other, "linked")

    monkeypatch.setattr(folder_module, "_LOCK_WAIT_S", 0.02)
    with open(folder.path / ".disttune-lock", "w") as stuck:
        fcntl.flock(stuck, fcntl.LOCK_EX)
        folder.add(binary(), OLD)
        prune(folder, Pick("entry", "new", 2))
    assert read(folder)


def test_autotune_refuses_what_is_no_folder(tmp_path, fresh_tuner):  # noqa: F811
    (tmp_path / "file").touch()
    with pytest.raises(TypeError, match="kernels must be a path"), disttune.autotune(kernels=True):
        pass
    with pytest.raises(disttune.CacheError, match="Not a directory"), disttune.autotune(kernels=tmp_path / "file"):
        pass
