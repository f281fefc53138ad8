import errno
import gc
import json
import math
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disttune.cache import CacheError, Environment, Evidence, check_writable, limits, read_cache, save_entries, store
from tests.cache.samples import make_entry, names_in

THREE = [make_entry(size) for size in (1, 2, 4)]


def edit(path, change, **options):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document, **options))


def assert_refused_and_untouched(path, cause):
    before = path.read_bytes()
    for action in read_cache, lambda path: save_entries(path, [make_entry(64)]):
        with pytest.raises(CacheError, match=cause) as refusal:
            action(path)
        assert str(refusal.value).startswith(str(path))
        assert "\n" not in str(refusal.value)
    assert gc.isenabled()
    assert path.read_bytes() == before
    assert names_in(path.parent) == [path.name]


awkward_text = st.text('"\\[]{}\n\0 a\u00e9\U0001f600', max_size=6)
entries = st.builds(
    make_entry,
    st.integers(-1, 3),
    awkward_text,
    st.lists(awkward_text | st.floats(), max_size=2),
    environment=st.builds(Environment, awkward_text, awkward_text),
    rank=st.none() | st.integers(0, 2),
    group_size=st.none() | st.integers(1, 2),
    evidence=st.dictionaries(awkward_text, awkward_text | st.floats(-1e9, 1e9), max_size=2).map(Evidence),
)


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(st.lists(entries, min_size=1, max_size=4, unique_by=lambda entry: entry.storage_key))
def test_round_trip(tmp_path_factory, saved):
    path = tmp_path_factory.mktemp("round_trip") / "cache.json"
    save_entries(path, saved)
    assert {entry.storage_key: entry for entry in read_cache(path, strict=True)} == {
        entry.storage_key: entry for entry in saved
    }


def test_no_entries_no_file(tmp_path, path):
    save_entries(path, [])
    save_entries(tmp_path / "new" / "cache.json", [])
    assert read_cache(path) == []
    assert names_in(tmp_path) == []


def test_saves_merge_and_the_newer_entry_wins(path):
    newer = make_entry(2, tactic=7, tuned_at_us=THREE[1].tuned_at_us + 1)
    save_entries(path, [THREE[2], newer])
    save_entries(path, THREE[:2])
    assert read_cache(path) == [THREE[0], newer, THREE[2]]


def test_an_unchanged_file_is_not_rewritten(path):
    save_entries(path, THREE)
    before = path.stat()
    save_entries(path, THREE[:1])
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_links_modes_and_missing_folders(tmp_path, path):
    target = tmp_path / "a" / "b" / "real.json"
    path.symlink_to(target)
    save_entries(path, THREE[:1])
    target.chmod(0o640)
    save_entries(str(path), THREE)
    assert path.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert read_cache(target) == THREE


def test_the_longest_file_name(tmp_path):
    save_entries(tmp_path / ("c" * 255), THREE)
    assert read_cache(tmp_path / ("c" * 255)) == THREE


def test_evidence_is_written_as_strict_json(path):
    save_entries(
        path, [make_entry(evidence=Evidence({"margin_us": math.inf, "samples": np.int64(3), "all": [np.nan, 1.5]}))]
    )
    stored = json.loads(path.read_text())["entries"][0]["evidence"]
    assert stored == {"margin_us": None, "samples": 3, "all": [None, 1.5]}


def test_an_entry_that_would_not_read_back_is_not_saved(path):
    with pytest.raises(CacheError, match="runner_versions"):
        save_entries(path, [make_entry(runner_versions=(1,))])
    assert names_in(path.parent) == []


def test_a_full_disk_leaves_the_file_as_it_was(path, monkeypatch):
    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    save_entries(path, THREE[:1])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CacheError, match="No space left"):
        save_entries(path, THREE)
    assert read_cache(path) == THREE[:1]
    assert names_in(path.parent) == [path.name]


@pytest.mark.parametrize("layout", [None, {"sort_keys": True}])
def test_a_cut_anywhere_keeps_the_entries_before_it(path, warnings, layout):
    save_entries(path, THREE)
    if layout:
        edit(path, lambda document: None, **layout)
    text = path.read_text().rstrip()
    last_member = '"tuning_id": "linear-{}"}}' if layout else "\n    }}"
    ends = [0]
    for size in 1, 2, 4:
        ends.append(text.index(last_member.format(size), ends[-1]) + len(last_member.format(size)))
    for cut in sorted({*range(1, len(text), 7), *ends[1:]}):
        path.write_text(text[:cut])
        assert read_cache(path) == THREE[: sum(end <= cut for end in ends[1:])]
    assert warnings
    assert all("cut short" in message for message in warnings)


def test_a_large_entry_is_salvaged(path):
    large = make_entry(1, evidence=Evidence({"failures": [{"message": "\U0001f600" * 9, "rank": None}] * 2000}))
    save_entries(path, [large, THREE[1]])
    path.write_bytes(path.read_bytes()[:-50])
    assert read_cache(path) == [large]


DAMAGE = {
    "cut short": (lambda data: data[:-100], "cut short", [0, 1]),
    "one bad entry": (lambda data: data.replace(b"[[2, ", b'[["2", '), 'entry 2 is unreadable: "shapes"', [0, 2]),
    "a lost quote": (lambda data: data.replace(b'"linear-2"', b'"linear-2'), "not valid JSON at line 18", [0, 2]),
    "bad bytes": (lambda data: data.replace(b"linear-1", b"linear\xff1"), "not valid JSON", [1, 2]),
    "a huge number": (lambda data: data.replace(b"[[1,", b"[[" + b"1" * 5000 + b","), "too long", [1, 2]),
    "entries renamed": (lambda data: data.replace(b'"entries"', b'"entr1es"'), "not a list", [0, 1, 2]),
    "a trailing comma": (lambda data: data.replace(b"}\n  ]", b"},\n  ]"), "not valid JSON", [0, 1, 2]),
    "zeros": (lambda data: bytes(len(data)), "not valid JSON", []),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_once_salvaged_and_kept_aside(path, warnings, kind):
    damage, cause, survivors = DAMAGE[kind]
    good = [THREE[index] for index in survivors]
    save_entries(path, THREE)
    damaged = damage(path.read_bytes())
    path.write_bytes(damaged)

    with pytest.raises(CacheError, match=cause):
        read_cache(path, strict=True)
    assert read_cache(path) == good
    assert names_in(path.parent) == [path.name]

    save_entries(path, [make_entry(64)])
    assert read_cache(path, strict=True) == [*good, make_entry(64)]
    _, aside = names_in(path.parent)
    assert path.with_name(aside).read_bytes() == damaged
    assert len(warnings) == 1
    assert str(path) in warnings[0] and cause in warnings[0]
    assert aside in warnings[0]


def test_an_empty_file_is_named_and_replaced(path, warnings):
    path.touch()
    assert read_cache(path) == []
    save_entries(path, THREE)
    assert read_cache(path) == THREE
    assert names_in(path.parent) == [path.name]
    assert len(warnings) == 1 and "empty" in warnings[0]


def test_strict_reading_names_a_missing_file(path):
    with pytest.raises(CacheError, match="no such file"):
        read_cache(path, strict=True)


def test_every_field_is_checked(path):
    save_entries(path, THREE[:1])
    document = json.loads(path.read_text())
    (record,) = document["entries"]
    wrong = [{**record, name: value} for name in record for value in (1.5, [[1.5]])]
    wrong += [{name: value for name, value in record.items() if name != missing} for missing in record]
    changes = {"rank": True, "parts": 0, "runner": "Other()", "runner_versions": [], "candidates": {"0": 1}}
    wrong += [{**record, name: value} for name, value in changes.items()]
    path.write_text(json.dumps({**document, "entries": [*wrong, None, []]}))
    assert read_cache(path) == []


NOT_JSON = "layers: 32\n", '{"step": 1}\n{"step": 2}\n', "PK\3\4\0\0", "cp disttune-cache.json /srv\n"


@pytest.mark.parametrize("text", ["{}", "[]", "null", '{"entries": [], "format_version": 1}', *NOT_JSON])
def test_a_foreign_file_is_refused(path, text):
    path.write_text(text)
    assert_refused_and_untouched(path, "not a disttune cache")
    with pytest.raises(CacheError, match="not a disttune cache"):
        check_writable(path)


@pytest.mark.parametrize("sort_keys", [False, True])
@pytest.mark.parametrize("cut", [0, 5])
def test_a_newer_format_is_refused(path, sort_keys, cut):
    save_entries(path, THREE)
    edit(path, lambda document: document.update(format_version=2), sort_keys=sort_keys)
    os.truncate(path, path.stat().st_size - cut)
    assert_refused_and_untouched(path, "newer format version 2")
    with pytest.raises(CacheError, match="newer"):
        check_writable(path)


@pytest.mark.parametrize("text", ["[" * 100_000, '{"a":' * 201 + "1" + "}" * 201, "[[]," * 5000])
def test_deep_nesting_is_refused(path, text):
    path.write_text(text)
    assert_refused_and_untouched(path, "nested too deeply")


def test_brackets_in_a_message_are_not_nesting(path):
    entry = make_entry(evidence=Evidence({"path": "C:\\", "message": '"' + "[{" * 500}))
    save_entries(path, [entry])
    assert read_cache(path) == [entry]


def test_an_oversized_file_is_refused(path):
    path.touch()
    os.truncate(path, limits.MAX_BYTES + 1)
    for action in read_cache, check_writable, lambda path: save_entries(path, THREE):
        with pytest.raises(CacheError, match="too large"):
            action(path)
    assert path.stat().st_size == limits.MAX_BYTES + 1


def test_the_limit_on_entries_holds_for_reading_and_for_saving(path, monkeypatch):
    save_entries(path, THREE)
    monkeypatch.setattr(limits, "MAX_ENTRIES", 3)
    with pytest.raises(CacheError, match="too many entries"):
        save_entries(path, [make_entry(64)])
    assert read_cache(path) == THREE
    monkeypatch.setattr(limits, "MAX_ENTRIES", 2)
    assert_refused_and_untouched(path, "too many entries")


def test_check_writable_makes_folders_and_no_file(tmp_path):
    check_writable(tmp_path / "a" / "b" / "cache.json")
    assert names_in(tmp_path / "a" / "b") == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("folder", "is a folder"),
        ("missing/", "not the name of a file"),
        ("read-only/sub/cache.json", "read-only is not a folder"),
        ("read-only", "the file is read-only"),
        ("pipe", "not a regular file"),
        ("loop", "symbolic links"),
        ("x" * 300, "too long"),
    ],
)
def test_paths_that_cannot_be_saved_to(tmp_path, name, cause):
    (tmp_path / "folder").mkdir()
    save_entries(tmp_path / "read-only", THREE)
    (tmp_path / "read-only").chmod(0o444)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for action in check_writable, lambda path: save_entries(path, [make_entry(64)]):
        with pytest.raises(CacheError, match=cause):
            action(f"{tmp_path}/{name}")
    assert names_in(tmp_path) == ["folder", "loop", "pipe", "read-only"]


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOENT])
def test_a_folder_that_takes_no_files(path, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch, pytest.raises(CacheError, match="can't be written"):
        patch.setattr(os, "open", refuse)
        check_writable(path)


@pytest.mark.parametrize("has_locks", [True, False])
def test_threads_save_together_with_or_without_locks(path, warnings, request, has_locks):
    if not has_locks:
        request.getfixturevalue("no_locks")
    saved = [make_entry(size) for size in range(16)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda entry: save_entries(path, [entry]), saved, timeout=60))
    assert read_cache(path) == saved
    assert names_in(path.parent) == [path.name]
    assert warnings == []


def test_without_locks_a_save_that_was_overtaken_merges_again(tmp_path, path, no_locks, monkeypatch):
    rival = tmp_path / "rival.json"
    save_entries(rival, THREE[:1])
    render = store._render

    def overtake(*args):
        if rival.exists():
            rival.replace(path)
        return render(*args)

    monkeypatch.setattr(store, "_render", overtake)
    save_entries(path, THREE[1:])
    assert read_cache(path) == THREE
