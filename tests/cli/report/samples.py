"""Entries with evidence, and ways to read the page that they give."""

import json
from html.parser import HTMLParser

from disttune.cache import Evidence, Pins, Stored, encode_tactic
from disttune.cache.trials import Row, Trials, pack
from disttune.cli.report.page import render
from disttune.cli.report.results import read_result
from tests.cache.samples import make_entry

HOSTILE = [
    '</script><script>document.title="run"</script><img src=x onerror="document.title=1">',
    "<!--<script>\"'&amp;{{ 7 * 7 }}${x}`</style></title>",
    "lone \ud800, nul \0, escape \x1b[2J, break \n\u2028, bidi \u202egnirts\u2066",
]


def finalist(tactic, time_us, slowness=(1, 1, 1, 1), margin=0.01, samples=8):
    slowest_us = time_us * max(slowness)
    figures = {"time_us": slowest_us, "margin_us": slowest_us * margin, "samples": samples}
    rank_us = {str(rank): time_us * factor for rank, factor in enumerate(slowness)}
    return {"runner": "GemmRunner", "tactic": encode_tactic(tactic), **figures, "rank_us": rank_us}


def failure(tactic, message, kind="RuntimeError"):
    return {"runner": "GemmRunner", "tactic": tactic, "rank": 1, "kind": kind, "message": message}


def tuned(size=16, op="linear", finalists=None, *, shapes=None, failures=(), tuning_s=1.0, **changes):
    """An entry that the first of `finalists` won."""
    finalists = finalists or [finalist("fast", 10), finalist("close", 16), finalist(-1, 20)]
    evidence = {name: finalists[0][name] for name in ("time_us", "margin_us", "samples")} | {
        "default_us": next((item["time_us"] for item in finalists if item["tactic"] == -1), None),
        "verified": True,
        "finalists": finalists,
        "failures": list(failures),
        "tuning_s": tuning_s,
    }
    entry = (
        make_entry(size, op)._replace(tactic=finalists[0]["tactic"], evidence=Evidence(evidence))._replace(**changes)
    )
    return entry if shapes is None else entry._replace(key=entry.key._replace(shapes=shapes))


def with_ranks(size, slowness, op="linear", margin=0.01, samples=8, **changes):
    finalists = [finalist(tactic, us, slowness, margin, samples) for tactic, us in (("a", 10), ("b", 12), (-1, 20))]
    return tuned(size, op, finalists, **changes)


def searched(rows, op="searched", size=16):
    """An entry whose search tried `rows`, as pairs of a tactic and its time."""
    entry = tuned(size, op)
    trials = [Row(number, "GemmRunner", encode_tactic(tactic), us) for number, (tactic, us) in enumerate(rows)]
    entry.evidence.data["trials"] = pack(Trials(trials, len(trials)))
    return entry


def hostile_entries(text):
    """`text` in every place that a user's words reach, with a slow rank so that the opening names them too."""
    entries = []
    for size in range(1, 9):
        for op, slowness in (text, (1, 2, 1)), *((f"op{n}", (1, 1, 1)) for n in range(4)):
            finalists = [finalist(text, 10, slowness) | {"runner": text}, finalist(-1, 20, slowness)]
            entry = tuned(size, op, finalists, failures=[failure(text, text, text)], strategy=text, runner=text)
            entry.evidence.data.update(verified=False, unverified_because=text, timer={"name": text})
            key = entry.key._replace(runners=(text, "Other()"), inputs=text, options=text)
            environment = entry.environment._replace(device=text, libraries=text)
            entries.append(entry._replace(key=key, environment=environment, runner_versions=("", "")))
    return [*entries, tuned(op="plain")]


def results_of(entries):
    return [read_result(entry) for entry in entries]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self.raw = source, [], {}
        self._open, self._texts = [], []
        self.feed(source)

    @classmethod
    def of(cls, entries, pins=(), name="cache.json"):
        return cls(render(Stored(list(entries), Pins(pins)), name))

    @property
    def data(self):
        return json.loads(self.raw["data"])

    def text(self, within=None):
        """What a reader sees in the element with that id, or in the whole page."""
        return " ".join("".join(text for ids, text in self._texts if within is None or within in ids).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag not in ("meta", "input"):
            self._open.append((tag, dict(attributes).get("id")))

    def handle_endtag(self, tag):
        assert self._open.pop()[0] == tag
        if tag in ("td", "th", "p"):
            self.handle_data(" ")

    def handle_data(self, text):
        tag, name = self._open[-1] if self._open else (None, None)
        if tag in ("script", "style"):
            self.raw[name or tag] = self.raw.get(name or tag, "") + text
        else:
            self._texts.append(({name for _, name in self._open}, text))
