"""Which parameters the report says mattered."""

import math
import random

import pytest

from disttune.cli.report.effects import effects_of
from tests.cli.report.samples import searched


def effects(rows):
    return effects_of(searched(rows).evidence.trials.rows)


def test_a_value_gets_no_credit_for_the_company_that_it_keeps():
    draw, rows = random.Random(0), []
    for _ in range(400):
        block = draw.choice((16, 64))
        idle = (block == 64) ^ (draw.random() < 0.1)  # nearly always tried with the good block
        way = draw.choice("ab")
        time_us = {16: 30, 64: 10}[block] * {"a": 1.2, "b": 1}[way] * draw.uniform(0.98, 1.02)
        rows.append(({"idle": idle, "way": way, "block": block, "fixed": 1}, time_us))
    block, way, idle = effects(rows)
    assert block == ("block", 64, 16, pytest.approx(3, rel=0.05))
    assert way == ("way", "b", "a", pytest.approx(1.2, rel=0.02))
    assert idle.parameter == "idle" and idle.ratio < 1.03


@pytest.mark.parametrize(
    "rows",
    [
        [({"a": n % 2}, 1 + n) for n in range(5)],
        [({"a": n % 2}, math.inf) for n in range(50)],
        [(n, 1 + n) for n in range(50)],
        [({"a": n, "b": -n}, 1 + n) for n in range(50)],
    ],
    ids=["few trials", "failures", "no parameters", "each value once"],
)
def test_nothing_is_said_without_evidence(rows):
    assert effects(rows) == []
