import dataclasses
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.guided_search import DEFAULT_RECORDING, Recording, search_buckets
from disttune import Space
from disttune.search import GuidedProposer
from disttune.search.history import History
from disttune.search.model import CAPACITY
from disttune.search.space import listed

CUBE = Space(dict.fromkeys("abcd", range(8)))
LIST = [{"a": a, "b": b} for a in range(5) for b in range(4)]


def bowl(point, ideal=5):
    return 100 * math.exp(0.03 * sum((value - ideal) ** 2 for value in point.values()))


def search(proposer, outcomes=lambda point: {None: bowl(point)}, batch=8):
    tried = []
    while points := proposer.ask(batch):
        tried += points
        for point in points:
            for bucket, outcome in outcomes(point).items():
                proposer.tell(point, outcome, bucket)
    return tried


def distinct(points):
    return len(set(map(repr, points)))


def test_the_default_comes_first_and_none_comes_twice():
    tried = search(GuidedProposer([*LIST, dict(LIST[3])]))
    assert tried[0] is LIST[0] and sorted(map(id, tried)) == sorted(map(id, LIST))


def test_the_limit_counts_earlier_trials():
    proposer = GuidedProposer(LIST, max_trials=5)
    assert proposer.tell(LIST[0], 1.0) and proposer.tell(LIST[0], 1.0, "another bucket")
    assert not proposer.tell({"a": 9, "b": 0}, 1.0)
    with pytest.raises(TypeError, match="latencies in µs"):
        proposer.tell(LIST[9], None)
    out = proposer.ask(10)
    assert (len(out), LIST[0] in out, proposer.trials, proposer.ask()) == (4, False, 5, [])


def test_leaders_go_by_medians_and_a_failure_is_final():
    history = History()
    samples = [30, 9], [1, 20, 20], [5, MemoryError(), 5, 5], [0], [10]
    for point, outcomes in enumerate(samples):
        for outcome in outcomes:
            history.add((point,), "small", outcome)
    history.add((0,), "large", 1.0)
    assert history.ranking("small") == [(3,), (0,), (4,), (1,)] and history.ranking("new") == []


def test_a_seed_decides_the_search():
    first, again, other = (search(GuidedProposer(CUBE, max_trials=40, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_the_best_of_a_billion_points_despite_noise(seed):
    rng = np.random.default_rng(seed)
    space = Space({f"p{n}": range(8) for n in range(10)}, lambda p0, p1: p0 + p1 <= 10)
    proposer = GuidedProposer(space, max_trials=250, seed=seed)
    tried = search(proposer, lambda point: {None: bowl(point) * rng.lognormal(0, 0.01)})
    assert all(point in space for point in tried)
    assert min(map(bowl, tried)) < 104  # at most one parameter is one step off


def test_it_learns_to_avoid_failures():
    def outcomes(point):
        return {None: MemoryError() if point["a"] + point["b"] > 5 else bowl(point, 2)}

    tried = search(GuidedProposer(CUBE, max_trials=100), outcomes)
    assert sum(point["a"] + point["b"] > 5 for point in tried[20:]) < 20  # at random, 54 would fail
    assert dict.fromkeys("abcd", 2) in tried


def test_each_bucket_gets_its_own_best():
    proposer = GuidedProposer(CUBE, max_trials=200)
    tried = search(proposer, lambda point: {ideal: bowl(point, ideal) for ideal in (1, 6)})
    assert all(dict.fromkeys("abcd", ideal) in tried for ideal in (1, 6))


def test_results_may_come_late_out_of_order_and_for_one_bucket_each():
    rng, proposer = np.random.default_rng(0), GuidedProposer(CUBE, max_trials=150)
    tried, out = [], proposer.ask(32)
    while out:
        point, bucket = out.pop(rng.integers(len(out))), rng.integers(3)
        proposer.tell(point, bowl(point) * (1 + bucket), bucket)
        tried.append(point)
        out += proposer.ask()
    assert distinct(tried) == len(tried) == 150
    assert min(map(bowl, tried)) < 104


def test_a_search_goes_on_from_the_trials_of_an_earlier_one():
    earlier = search(GuidedProposer(CUBE, max_trials=40))
    proposer = GuidedProposer(CUBE, max_trials=80)
    for point in earlier:
        proposer.tell(point, bowl(point))
    later = search(proposer)
    assert distinct(earlier + later) == 80
    assert np.median(list(map(bowl, later[:8]))) < np.median(list(map(bowl, earlier[:8]))) / 2


def test_it_stops_when_progress_has_and_a_late_gain_lets_it_go_on():
    proposer = GuidedProposer(CUBE, patience=30)
    assert len(tried := search(proposer, lambda point: {None: 100.0}, batch=1)) == 31
    assert proposer.tell(tried[-1], 50.0)
    assert len(search(proposer, lambda point: {None: 100.0}, batch=1)) == 30
    assert len(search(GuidedProposer(CUBE, patience=10), lambda point: {None: MemoryError()})) == 50


@pytest.mark.parametrize("as_list", [False, True])
def test_a_space_larger_than_the_model_and_its_pool_can_be_tried_whole(as_list, monkeypatch):
    for module in "guided", "model":
        monkeypatch.setattr(f"disttune.search.{module}.POOL", 300)
    space = Space(dict.fromkeys("abc", range(9)))
    tried = search(GuidedProposer(listed(space, 1000) if as_list else space), batch=50)
    assert distinct(tried) == len(tried) == 9**3 > CAPACITY


@dataclasses.dataclass
class Config:
    tile: tuple
    options: dict


def test_the_parameters_of_listed_candidates_may_be_nested_or_absent():
    def time_us(config):
        return bowl(dict(enumerate(config.tile))) * {"x": 1.5, "y": 1, None: 2}[config.options.get("mode")]

    tiles = [tuple(point.values()) for point in listed(Space(dict.fromkeys("abc", range(8))), 512)]
    configs = [Config(tile, options) for tile in tiles for options in ({}, {"mode": "x"}, {"mode": "y"})]
    tried = search(GuidedProposer(configs, max_trials=100), lambda config: {None: time_us(config)})
    assert Config((5, 5, 5), {"mode": "y"}) in tried


def test_the_recorded_mixture_of_experts_is_searched_well():
    recording = Recording(DEFAULT_RECORDING)

    def regret(seed):
        points = search_buckets(recording.space, lambda p: recording.micros[:, recording.index_of(p)], 192, seed)
        return recording.regret(list(map(recording.index_of, points)))

    assert np.mean(list(map(regret, range(20)))) < 0.008  # a single search may miss by far more


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="needs Linux's record of which threads ran")
def test_proposing_wakes_no_other_thread_and_needs_no_torch():
    program = """
import os, pathlib, sys, time
import disttune

def runs():
    others = [task for task in pathlib.Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
    return [(task / "schedstat").read_text() for task in others]

space = disttune.Space(dict.fromkeys("abcdef", range(9)))
before = None
while before != (before := runs()):  # BLAS's threads spin for a while after they start
    time.sleep(0.2)
disttune.explore(space, lambda batch: [1.0 + sum(point.values()) for point in batch], max_trials=200)
assert runs() == before and "torch" not in sys.modules
"""
    threads = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", program], env=os.environ | threads, cwd=root, check=True, timeout=120)
