import functools
import itertools
import pickle

import cloudpickle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from disttune import Space
from disttune.search import GuidedProposer
from disttune.search.space import listed

TILES = {"BM": (16, 32, 64), "BN": (32, 64)}
TEN_BILLION = {f"p{n}": range(10) for n in range(10)}


@pytest.fixture
def small_efforts(monkeypatch):
    """So that giving up takes no time."""
    for module in "space", "supply":
        monkeypatch.setattr(f"disttune.search.{module}.EFFORTS", (100, 1000, 5000))


def test_where_gets_what_it_names():
    def points(where):
        return [tuple(point.values()) for point in listed(Space(TILES, where), 10)]

    def fits(BM, BN, limit):
        return limit >= BM * BN

    expected = [(16, 32), (16, 64), (32, 32)]
    assert points(lambda BN, BM: BM * BN <= 1024) == expected
    assert points(lambda **p: p["BM"] * p["BN"] <= 1024) == expected
    assert points(lambda BM, *, limit=1024, **p: BM * p["BN"] <= limit) == expected
    assert points(functools.partial(fits, limit=1024)) == expected
    assert points([lambda BM: BM < 64, lambda BM, BN: BM + BN < 96]) == expected


def test_the_default_is_listed_first_and_a_long_list_not_at_all():
    space = Space(TILES, default={"BN": 64, "BM": 32})
    assert list(space.default.items()) == [("BM", 32), ("BN", 64)]
    assert listed(space, 6)[:2] == [space.default, {"BM": 16, "BN": 32}]
    assert listed(space, 5) is None
    assert listed(Space(TEN_BILLION), 200) is None


def test_values_keep_their_types():
    values = (1, 1.0, True, "1", None, (1, (2, None)), (1.0, (2, None)), ())
    space = Space({"v": (*values, 1, np.int64(1)), "n": np.arange(1)})
    assert repr([point["v"] for point in listed(space, 10)]) == repr(list(values))
    assert sorted(repr(point["v"]) for point in GuidedProposer(space).ask(20)) == sorted(map(repr, values))
    assert type(space.default["n"]) is int
    assert {"v": np.float64(1), "n": 0} in space
    for stranger in {"v": False, "n": 0}, {"v": [1], "n": 0}, {"v": {1}, "n": 0}, {"v": 1}, {"v": 1, "n": 0, "x": 0}, 1:
        assert stranger not in space


def test_a_space_cant_be_changed_from_outside_and_can_be_sent_to_a_worker():
    values = [1, 2]
    space = Space({"a": values}, lambda a: a > 1)
    values.append(3)
    space.default["a"] = space.parameters["a"] = 0
    assert listed(pickle.loads(cloudpickle.dumps(space)), 5) == [{"a": 2}]
    assert repr(Space({"a": range(100)})) == "Space(a=(0, 1, 2, 3, 4, 5, 6, ..., 99))"


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (([1, 2],), TypeError, "parameters must be a dict"),
        (({},), ValueError, "empty: it has no parameters"),
        (({1: (1,)},), TypeError, "name must be a string"),
        (({"a": ()},), ValueError, "empty: a has no values"),
        (({"a": 4},), TypeError, r"such as \(4,\)"),
        (({"a": "xy"},), TypeError, r"such as \('xy',\)"),
        (({"a": {"x", "y"}},), TypeError, "a set's order"),
        (({"a": [(1, [2])]},), TypeError, r"not the list \[2\]"),
        (({"a": [float("nan")]},), ValueError, "NaN"),
        (({"a": itertools.count()},), ValueError, "a has over 100,000 values"),
        ((TILES, "BM < 64"), TypeError, "where must be a function"),
        ((TILES, lambda config: True), TypeError, "takes config, which isn't a parameter. The space has BM, BN"),
        ((TILES, lambda *values: True), TypeError, "by name"),
        ((TILES, lambda: True), TypeError, "takes no parameter"),
        ((TILES, lambda BM, BN: (BM > 16, BN > 32)), TypeError, r"returned \(False, False\)"),
        ((TILES, lambda BM: 1 / (BM - 16)), ValueError, "where failed for {'BM': 16}: ZeroDivisionError"),
        ((TILES, lambda BM: BM > 64), ValueError, "empty: where is false for all its 6 combinations"),
        ((TEN_BILLION, lambda p9: p9 > 9), ValueError, "empty: where is false for all its 10,000,000,000"),
        ((TEN_BILLION, lambda **p: sum(p.values()) == 90), ValueError, "no valid point was found.*list of functions"),
        ((TILES, None, (16, 32)), TypeError, "default must be a dict"),
        ((TILES, None, {"BM": 16}), ValueError, "default has no value for BN"),
        ((TILES, None, {"BM": 16, "BN": 32, "BK": 1}), ValueError, "default has 'BK', which isn't a parameter"),
        ((TILES, None, {"BM": 16.0, "BN": 32}), ValueError, r"BM=16.0, which isn't one of \(16, 32, 64\)"),
        ((TILES, lambda BM: BM > 16, {"BM": 16, "BN": 32}), ValueError, "default isn't valid"),
    ],
)
def test_bad_input_is_named(arguments, kind, message, small_efforts):
    with pytest.raises(kind, match=message):
        Space(*arguments)


def test_ten_valid_points_among_ten_billion_are_all_found():
    links = [eval(f"lambda p{n}, p{(n + 3) % 10}: p{n} == p{(n + 3) % 10}") for n in range(10)]
    points = GuidedProposer(Space(TEN_BILLION, links)).ask(50)
    assert sorted(tuple(point.values()) for point in points) == [(n,) * 10 for n in range(10)]


def test_a_default_is_found_where_the_first_points_are_all_invalid():
    def space():
        return Space(TEN_BILLION, lambda **p: p["p0"] == 9 and p["p1"] > 4)

    assert space().default == space().default in space()


def test_points_that_no_draw_finds_are_reached_from_the_default_and_the_end_is_said_once(small_efforts, caplog):
    space = Space(TEN_BILLION, lambda **p: sum(p.values()) >= 88, dict.fromkeys(TEN_BILLION, 9))
    proposer = GuidedProposer(space)
    points = proposer.ask(100) + proposer.ask(100)
    assert len(points) == 1 + 10 + 55
    assert caplog.text.count("found no new valid point") == 1


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 4), min_size=3, max_size=3), st.integers(2, 5), st.integers(0, 6))
def test_a_space_holds_what_filtering_the_product_gives(sizes, modulus, least):
    parameters = dict(zip("abc", map(range, sizes), strict=True))
    where = [lambda c, a: (a + c) % modulus != 1, lambda b, c: b + c >= least]
    product = (dict(zip("abc", values, strict=True)) for values in itertools.product(*parameters.values()))
    valid = [p for p in product if where[0](p["c"], p["a"]) and where[1](p["b"], p["c"])]
    if not valid:
        with pytest.raises(ValueError, match="the space is empty"):
            Space(parameters, where)
        return
    space = Space(parameters, where)
    assert (space.default, listed(space, 64)) == (valid[0], valid)
    assert sorted(GuidedProposer(space).ask(100), key=repr) == valid
