"""The page's source: text stays text, nothing is fetched, and nothing is lost."""

import base64
import hashlib
import random

import pytest

from disttune.cache import Evidence, Pin
from tests.cli.report.samples import HOSTILE, Page, failure, hostile_entries, tuned, with_ranks

JUNK = [None, True, -1, 0, 1e-320, 1e308, float("inf"), 10**400, 2.5, "", "text", [], [None, 3], [[{}]], {}, {"²": 1}]


def hostile_page(text):
    return Page.of(hostile_entries(text), [Pin(text, ((), text, text), text, text, text, (), 1)], name=text)


@pytest.mark.parametrize("text", HOSTILE)
def test_names_and_messages_add_no_markup_and_nothing_invisible(text):
    page = hostile_page(text)
    assert page.elements == hostile_page("harmless").elements
    assert "<" not in page.raw["data"]
    shown = text if text.isprintable() else text.encode("unicode_escape").decode()
    assert f"in 8 of 8 buckets of {shown}." in page.text("ranks")
    assert shown in page.text("pins") and shown in page.data["shared"]
    names = [op["name"] for op in page.data["ops"]] + [item for item in page.data["shared"] if isinstance(item, str)]
    assert all(map(str.isprintable, [*names, page.source.replace("\n", "")]))


def test_a_very_long_text_is_cut_and_says_so():
    page = Page.of([tuned(op="start" + "x" * 10**6 + "end", failures=[failure(1, "y" * 10**6)])])
    name = page.data["ops"][0]["name"]
    assert name.startswith("start") and name.endswith("end") and "998,008 characters left out" in name
    assert len(page.source) < 100_000


def test_the_policy_allows_only_the_pages_own_script_and_style():
    page = Page.of([tuned()])
    (policy,) = (found["content"] for _, found in page.elements if found.get("http-equiv") == "Content-Security-Policy")
    allowed = dict(rule.split(" ", 1) for rule in policy.split("; "))
    for kind in "script", "style":
        digest = base64.b64encode(hashlib.sha256(page.raw[kind].encode()).digest()).decode()
        assert allowed.pop(f"{kind}-src") == f"'sha256-{digest}'"
    assert "default-src" in allowed and set(allowed.values()) == {"'none'"}
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.elements)
    assert not any(sink in page.raw["script"] for sink in ("innerHTML", "outerHTML", "insertAdjacentHTML", ".write("))


def spoiled_entries():
    """Each has junk in some places of its evidence, at any depth."""
    rng = random.Random(0)

    def spoil(value):
        if rng.random() < 0.12:
            return rng.choice(JUNK)
        if isinstance(value, dict):
            return {name: spoil(item) for name, item in value.items() if rng.random() > 0.05}
        return [spoil(item) for item in value] if isinstance(value, list) else value

    for size in range(240):
        entry = with_ranks(size // 2, (1, 1.5, 1), f"op{size // 24}", failures=[failure(1, "no")])
        extras = {"timer": {"name": "host"}, "tried": 3, "listed": 4, "unverified_because": "", "default_tactic": 0}
        evidence = {name: spoil(item) for name, item in (entry.evidence.data | extras).items()}
        yield entry._replace(evidence=Evidence(evidence if size else {}), rank=size % 2 if size % 3 else None)


def rows_in(page):
    return [row for op in page.data["ops"] for family in op["families"] for row in family[-1]]


def test_evidence_can_hold_anything_and_every_entry_keeps_its_row():
    entries = list({entry.storage_key: entry for entry in spoiled_entries()}.values())
    page = Page.of([*entries, tuned(op="late", tuned_at_us=2**63 - 1)], [Pin("op1", None, None, None, "b", (), 1)])
    assert len(rows_in(page)) == len(entries) + 1
    assert any("unreadable item" in str(text) for text in page.data["shared"])


def test_an_empty_cache_gives_a_page():
    assert "The cache has no entries." in Page.of([]).text()


def test_more_entries_add_a_little_data_and_no_elements():
    small, large = (Page.of(with_ranks(n % 10, [1] * 8, f"op{n // 10}") for n in range(size)) for size in (10, 510))
    assert len(rows_in(large)) == 510
    assert [op["name"] for op in large.data["ops"]] == [f"op{n}" for n in range(51)]
    assert large.elements == small.elements
    assert len(large.source) - len(small.source) < 500 * 400
