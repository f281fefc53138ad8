import pytest

from disttune.cache import Evidence, read_cache, save_entries
from tests.cache.samples import make_entry

MEMBERS = [name for name in dir(Evidence) if not name.startswith("_") and name not in ("pinned", "timer", "unreadable")]


def test_members_have_types():
    finalist = {"runner": "R", "tactic": None, "samples": 5.0, "rank_us": {"0": 2, "one": 3, "2": "slow"}}
    evidence = Evidence({"time_us": 2, "default_us": 5, "sizes": [[9, 16.0]], "finalists": [finalist, {"runner": "R"}]})
    (trial,) = evidence.finalists
    assert (trial.runner, trial.tactic, trial.samples, trial.rank_us) == ("R", None, 5, {0: 2.0})
    assert (evidence.gain, evidence.sizes, evidence.unreadable) == (2.5, [(9, 16)], 1)


@pytest.mark.parametrize("junk", [None, -1, 10**400, [["a"]], {"dict": 3}], ids=range(5))
def test_junk_reads_as_missing(junk):
    spoiled, empty = Evidence(dict.fromkeys([*MEMBERS, "timer"], junk)), Evidence()
    assert [getattr(spoiled, name) for name in MEMBERS] == [getattr(empty, name) for name in MEMBERS]
    assert spoiled.timer.name == ""


def test_junk_and_unknown_keys_survive_a_load_and_a_save(tmp_path):
    data = {"time_us": "soon", "energy_j": 3, "finalists": [7, {"runner": "R", "tactic": 1, "watts": 700}]}
    save_entries(tmp_path / "a.json", [make_entry(evidence=Evidence(data))])
    (entry,) = read_cache(tmp_path / "a.json")
    assert (entry.evidence.time_us, len(entry.evidence.finalists)) == (None, 1)
    save_entries(tmp_path / "b.json", [entry])
    assert read_cache(tmp_path / "b.json")[0].evidence.data == data
