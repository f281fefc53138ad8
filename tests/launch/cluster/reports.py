"""How to start job.py, and what it must leave on the hosts."""

import json
from pathlib import Path

from disttune.cache import read_cache

JOB = Path(__file__).with_name("job.py")
CACHE = "disttune-cache.json"


def assert_tuned(hosts, *names):
    """`names` has the host of each rank. Returns the ranks' reports, and removes them."""
    reports = []
    for rank, host in enumerate(names):
        path = hosts.folder(host) / f"rank{rank}.json"
        reports.append(report := json.loads(path.read_text()))
        path.unlink()
        assert (report["hosts"], report["total"]) == (list(names), len(names))
        assert report["picks"] == {"shared": 1, "own": rank, "last": 2}
    owners = range(len(names)) if len(names) > 1 else [None]
    assert stored(hosts).keys() == {("shared", None), ("last", None), *(("own", owner) for owner in owners)}
    assert not list(hosts.folder("node2").iterdir()), "only rank 0's host keeps files"
    return reports


def stored(hosts):
    return {(entry.key.op, entry.rank): entry for entry in read_cache(hosts.folder("node1") / CACHE)}
