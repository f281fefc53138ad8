"""Writing misses while serving."""

import threading

import pytest

from disttune import AutoTuner
from disttune.cache.miss_file import read_misses
from disttune.serving import miss_log, miss_writer
from tests.tuner.scripted import Scripted, by_rows, pick, rows, run_python, tune, warnings_in

pytestmark = pytest.mark.usefixtures("scripted")
CONFIG = by_rows()


@pytest.fixture
def log(tmp_path, monkeypatch, scripted):
    monkeypatch.setenv("DISTTUNE_MISS_LOG", str(log := tmp_path / "logs" / "misses.jsonl"))
    monkeypatch.setattr(miss_writer, "NEW_MISS_WAIT_S", 60)
    log.parent.mkdir()
    return log


def serve(*sizes):
    return [pick(Scripted(), [rows(size) * 1234.5], CONFIG) for size in sizes]


def logged(log):
    AutoTuner.get().state.misses.writer.flush()
    return [(miss.shapes, miss.calls) for miss in read_misses(log)[0]]


def test_each_bucket_is_logged_with_its_calls_and_none_is_written_by_the_caller(log, monkeypatch):
    threads, append = set(), miss_writer.append_misses
    monkeypatch.setattr(miss_writer, "append_misses", lambda *a: (threads.add(threading.get_ident()), append(*a))[1])
    tune(Scripted(), [rows(8)], CONFIG)
    assert serve(3, 8) == ["fast", "fast"] and not log.exists() and not threads
    serve(100, 9, *[12] * 1000)
    assert logged(log) == [(((12, 4),), 1001), (((100, 4),), 1)]
    assert threads and threading.get_ident() not in threads
    text = log.read_text()
    assert "1234" not in text and "the largest bucket is 8x4" in text and text.count("\n") < 15


def test_a_rotated_log_gets_the_calls_since(log):
    serve(9, 9, 9)
    assert logged(log) == [(((9, 4),), 3)]
    log.rename(log.with_suffix(".1"))
    serve(9)
    assert logged(log) == [(((9, 4),), 1)]


def test_serving_goes_on_without_a_log_and_catches_up_later(log, caplog):
    log.parent.rmdir()
    assert serve(9, 20, 20) == [-1] * 3
    assert sum("can't be written: No such file or directory. Serving goes on" in w for w in warnings_in(caplog)) == 1
    log.parent.mkdir()
    assert logged(log) == [(((20, 4),), 2), (((9, 4),), 1)]


def test_a_disk_that_hangs_holds_up_no_call(log, monkeypatch):
    disk, append = threading.Event(), miss_writer.append_misses
    monkeypatch.setattr(miss_writer, "append_misses", lambda *a: (disk.wait(), append(*a))[1])
    monkeypatch.setattr(miss_writer, "NEW_MISS_WAIT_S", 0.01)
    serve(9)
    monkeypatch.setattr(miss_writer, "NEW_MISS_WAIT_S", 1e6)
    serve(9, 20)
    disk.set()
    assert logged(log) == [(((9, 4),), 2), (((20, 4),), 1)]


def test_misses_that_find_no_room_are_counted_together(log, monkeypatch):
    monkeypatch.setattr(miss_log, "MAX_COUNTS_OF_OP", 1)
    serve(9, 20, 40)
    assert [calls for _, calls in logged(log)] == [2, 1]
    assert read_misses(log)[0][0].reason == "too many different misses to tell apart"


def test_forked_and_killed_processes_log_their_own_calls(log):
    source = """
        import multiprocessing, signal
        from disttune.serving import miss_writer
        miss_writer.NEW_MISS_WAIT_S = miss_writer.EXIT_WAIT_S = 60
        config, runner = by_rows(), Scripted()
        def serve(size, calls, killed=False):
            for _ in range(calls):
                pick(runner, [rows(size)], config)
            if killed:
                os.kill(os.getpid(), signal.SIGKILL)
        serve(9, 3)
        for arguments in (9, 7), (20, 1, True):
            child = multiprocessing.get_context("fork").Process(target=serve, args=arguments)
            child.start()
            child.join()
        serve(9, 1)
    """
    assert (done := run_python(source)).returncode == 0, done.stderr
    assert [(miss.shapes, miss.calls) for miss in read_misses(log)[0]] == [(((9, 4),), 11), (((20, 4),), 1)]
