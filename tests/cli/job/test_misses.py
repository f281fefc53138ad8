"""`run --miss-log` and `tune --misses`"""

import json
import sys
from pathlib import Path

from disttune.cache import read_cache
from disttune.cache.miss_file import read_misses
from tests.cli.job.commands import CACHE, messages, write_script
from tests.cli.job.forked import run_each
from tests.launch import jobs

SCRIPT = """
    import multiprocessing
    from disttune.serving import miss_writer
    from tests.tuner.scripted import Clock, Scripted, by_rows, pick, rows
    Clock.install()
    miss_writer.NEW_MISS_WAIT_S = miss_writer.EXIT_WAIT_S = 60

    def serve(op, words):
        for word in words:
            pick(Scripted(), [rows(9).half() if word == "half" else rows(int(word))], by_rows((1, 2)), op)

    def worker():
        serve("worker", sys.argv[1:2])
        os.kill(os.getpid(), signal.SIGKILL)

    child = multiprocessing.get_context("fork").Process(target=worker)
    child.start()
    child.join()
    serve("op", sys.argv[1:])
"""


def buckets(folder):
    return sorted((entry.key.op, entry.key.shapes[0][0]) for entry in read_cache(folder / CACHE))


def test_serve_tune_the_misses_and_serve_strictly(tmp_path):
    """One test, because its process takes seconds to start."""
    script, production = write_script(tmp_path, SCRIPT), ["100", "20", "100"]
    foreign = {
        "disttune_miss": 1,
        "op": "triton::m.\x1b[2Jk\n",
        "calls": 5,
        "shapes": [[3]],
        "bucket": [],
        "inputs": "",
    }
    foreign |= {"options": "key='n=3'", "runners": ["Triton(1)"], "device": "cuda: X", "libraries": ""}
    foreign |= {"group_size": None, "reason": "", "refused": ""}
    (tmp_path / "host2.jsonl").write_text(json.dumps(foreign) + '\n{"disttune_mi')
    commands = [
        (["tune", script, "2"], {}),
        (["run", "--miss-log", "none.jsonl", script, "2"], {}),
        (["run", "--miss-log", "gone/log.jsonl", script, "9"], {}),
        (["run", "--miss-log", "log.jsonl", script, *production], {}),
        (["run", script, "1", "half"], {"DISTTUNE_MISS_LOG": "log.jsonl"}),
        (["tune", "--misses", "none.jsonl", script, "2"], {}),
        (["tune", "--misses", CACHE, script, "2"], {}),
        (["tune", "--misses", script], {}),
        (["tune", "--misses", "log.jsonl", "--misses", "host2.jsonl", script, "2"], {"DISTTUNE_MISS_LOG": "no.jsonl"}),
        (["run", "--strict", script, *production], {}),
    ]
    results = run_each(tmp_path, [([verb, "--no-triton", *rest], variables) for (verb, *rest), variables in commands])
    assert [status for status, _ in results] == [0, 0, 0, 0, 0, 0, 1, 2, 0, 0], results
    _, _, unwritable, _, _, empty, not_a_log, _, tuned, strict = (output for _, output in results)

    assert "the miss log can't be written" in unwritable and "had 2 misses" in unwritable
    assert "the miss log is empty" in empty and "isn't a miss log" in not_a_log
    assert "host2.jsonl: skipped 1 damaged line" in messages(tuned)
    assert "the cache now covers 3 of 5 logged misses, with 4 of 10 calls. Not tuned:" in messages(tuned)
    assert tuned.partition("Not tuned:\n")[2].splitlines() == [
        r"  triton::m.\x1b[2Jk\n key='n=3', 5 calls: --no-triton leaves it to Triton",
        "  op 16x4 float16, 1 call: another dtype: called with (float32), not (float16)",
    ]
    assert strict == "" and not (tmp_path / "no.jsonl").exists()
    assert buckets(tmp_path) == [("op", size) for size in (1, 2, 32, 128)] + [("worker", size) for size in (1, 2, 128)]


def test_the_cycle_on_two_ranks(tmp_path):
    body = """
        from tests.tuner.scripted import Clock, Scripted, by_rows, pick, rows
        Clock.install()
        pick(Scripted(), [rows(int(sys.argv[1 + rank()]))], by_rows((1, 2)))
    """
    script, bin_ = write_script(tmp_path, body), Path(sys.executable).parent
    (tmp_path / CACHE).write_text('{"kind": "disttune-cache", "format_version": 1, "entries": []}')

    def on_two_ranks(verb, *arguments):
        return jobs.run([bin_ / "mpirun", "-n", "2", bin_ / "disttune", verb, "--no-triton", *arguments], tmp_path)

    on_two_ranks("run", "--miss-log", "log.jsonl", script, "20", "100")
    assert [miss.shapes for miss in read_misses(tmp_path / "log.jsonl")[0]] == [((20, 4),), ((100, 4),)]
    assert "covers 2 of 2 logged misses" in on_two_ranks("tune", "--misses", "log.jsonl", script, "2", "2")
    assert buckets(tmp_path) == [("op", size) for size in (1, 2, 32, 128)]
    assert "miss" not in on_two_ranks("run", "--strict", script, "20", "100")
