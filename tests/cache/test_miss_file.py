"""The miss log as a file."""

import codecs
import json
import multiprocessing

import pytest

from disttune.cache import CacheError, Environment, Key, miss_file
from disttune.cache.miss_file import LoggedMiss, append_misses, lines_of, read_misses


def miss(size, calls=1, op="op"):
    key = Key(op, ("R()",), ((size, -1), ()), "float32, None", "")
    return LoggedMiss(key, Environment("cpu: x", "torch 2"), None, ((size, 3), ()), "why", "", calls)


def text_of(*misses):
    return b"".join(lines_of(misses))


@pytest.fixture
def log(tmp_path):
    return tmp_path / "misses.jsonl"


def test_lines_add_up_and_the_most_frequent_comes_first(log):
    odd = miss(8, 4, op='a\n\ud800{"disttune_miss": 1}')
    append_misses(log, [miss(2, 3), odd])
    append_misses(log, [miss(2, 3)])
    assert read_misses(log) == ([miss(2, 6), odd], 0)


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"\0" * 99 + b"\n" + data.rstrip(),
        lambda data: b"\n".join(json.dumps(json.loads(line), sort_keys=True).encode() for line in data.splitlines()),
    ],
)
def test_what_an_editor_or_a_tool_has_saved_reads_the_same(log, saved):
    log.write_bytes(saved(text_of(miss(2, 2), miss(4))))
    assert read_misses(log) == ([miss(2, 2), miss(4)], 0)


def test_a_torn_line_costs_no_other_whether_logs_are_joined_or_appended_to(log):
    torn = text_of(miss(1), miss(2))[:-30]
    log.write_bytes(torn + text_of(miss(4)).rstrip() + codecs.BOM_UTF8 + torn)
    append_misses(log, [miss(8)])
    assert read_misses(log) == ([miss(1, 2), miss(4), miss(8)], 2)
    assert json.loads(log.read_bytes().splitlines()[-1])["shapes"] == [[8, 3], []]


def test_fields_of_the_wrong_type_are_damage(log):
    good = json.loads(text_of(miss(2)))
    edits = [{name: {"py/object": "os.system"}} for name in good]
    edits += [{"calls": True}, {"calls": 0}, {"shapes": [[-1]]}, {"shapes": [[2**70]]}, {"runners": "R()"}]
    lines = [json.dumps(good | edit) for edit in [{"new field": 1}, *edits]] + ["[" * 100_000, "7"]
    log.write_text("\n".join(lines))
    assert read_misses(log) == ([miss(2)], len(lines) - 1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda log: None, "No such file"),
        (lambda log: log.mkdir(), "isn't a regular file"),
        (lambda log: log.write_text('{"kind": "disttune-cache"}'), "isn't a miss log"),
        (lambda log: log.write_text('{"disttune_miss": 2}'), "upgrade disttune"),
    ],
)
def test_other_files_are_refused(log, make, cause):
    make(log)
    with pytest.raises(CacheError, match=cause):
        read_misses(log)


def test_another_kind_of_file_is_never_written(log):
    log.write_text("my notes\n")
    with pytest.raises(CacheError, match="something other than misses"):
        append_misses(log, [miss(1)])
    assert log.read_text() == "my notes\n"


def append_many(log, own):
    for _ in range(100):
        append_misses(log, [miss(1), miss(own)])


def test_processes_lose_no_call_while_a_full_log_is_summed(log, monkeypatch):
    monkeypatch.setattr(miss_file, "MAX_BYTES", 8000)
    monkeypatch.setattr(miss_file, "LOCK_WAIT_S", 60)
    writers = [multiprocessing.get_context("fork").Process(target=append_many, args=(log, own)) for own in (2, 3, 4)]
    for step in ("start", "join"):
        for writer in writers:
            getattr(writer, step)()
    assert read_misses(log) == ([miss(1, 300), miss(2, 100), miss(3, 100), miss(4, 100)], 0)
    assert log.stat().st_size <= 8000


def test_with_too_many_distinct_misses_the_rarest_go(log, monkeypatch):
    monkeypatch.setattr(miss_file, "MAX_BYTES", 2000)
    dropped = append_misses(log, [miss(size, size) for size in range(1, 30)])
    assert 0 < dropped < 29 and log.stat().st_size <= 1000
    assert read_misses(log)[0] == [miss(size, size) for size in range(29, dropped, -1)]
