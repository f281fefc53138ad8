"""A space with one best point for each number of rows, on the scripted clock."""

import math

from disttune import Space
from tests.tuner.scripted import Clock, Scripted

POWERS = tuple(2**n for n in range(8))
PARAMETERS = {"BM": POWERS, "BN": POWERS, "stages": (1, 2, 3, 4, 5, 6)}
LARGE = Space(PARAMETERS, where=lambda BM, BN: BM * BN <= 4096)


def time_us(point, rows=4):
    apart = math.log2(point["BM"] / rows) ** 2 + math.log2(point["BN"] / 32) ** 2 + (point["stages"] - 4) ** 2
    return 200 * (1 + 0.1 * apart)


def best(rows=4):
    return {"BM": rows, "BN": 32, "stages": 4}


def key(point):
    return tuple(point.values()) if isinstance(point, dict) else point


class Searched(Scripted):
    """`listed` may be a function of the rows. A tactic's first launch takes `compile_s` longer."""

    def __init__(self, listed=LARGE, body=None, compile_s=0.0, cost=time_us):
        super().__init__(body=body)
        self.listed, self.compile_s, self.cost = listed, compile_s, cost
        self.tried = {}  # with the numbers of rows that each has run on

    def get_valid_tactics(self, inputs, profile):
        return self.listed(len(inputs[0])) if callable(self.listed) else self.listed

    def forward(self, inputs, *, tactic=-1):
        if tactic != -1:
            Clock.spend(1e6 * self.compile_s * (key(tactic) not in self.tried))
            self.tried.setdefault(key(tactic), set()).add(len(inputs[0]))
        Clock.spend(2000 if tactic == -1 else self.cost(tactic, len(inputs[0])))
        return self.body(inputs, tactic)
