import json
import math

import pytest

from disttune.cache import CacheWriter, decode_tactic, describe_tactic, encode_tactic, read_stored
from disttune.cli.rows import pick_text
from tests.cache.samples import Config, Feature, Layout, Tile
from tests.cli.files.caches import A100, collective, refusal, saved, served, succeed, timed


@pytest.fixture
def path(tmp_path):
    return tmp_path / "c.json"


def picks(path):
    return [pick_text(entry) for entry in served(path)]


def pinned(path):
    (pin,) = read_stored(path).pins.active()
    return decode_tactic(pin.tactic)


EXAMPLE = Config(Tile(Layout.ROW, Feature.TMA))
TACTICS = [
    None, True, 0, -7, 2**70, 0.5, -math.inf, "", "it's", "default", "64", (), (1,), [1, ("a", None)],
    {"BLOCK": 64, "#": 1}, {1: (2,)}, Layout.COLUMN, Feature.TMA | Feature.SWIZZLE, Config(Tile(1, 2), 8),
]  # fmt: skip


def test_any_tactic_can_be_typed_as_it_is_shown_even_if_the_file_lacks_it(path):
    saved(path, timed(tactic=EXAMPLE))
    for tactic in TACTICS:
        succeed("pin", path, "linear", "--force", "--", describe_tactic(encode_tactic(tactic)))
        assert repr(pinned(path)) == repr(tactic)


def test_other_ways_to_type_one(path):
    others = "split-k", "64", "plain", {"M": 1, "N": 2}
    saved(path, timed(tactic=Tile(1, 2), others=others, evidence={"default_tactic": "plain", "listed": 99}))
    typed = {
        "split-k": "split-k", "64": "64", "{N: 2, M: 1}": {"M": 1, "N": 2}, "Tile(n=4,m=3)": Tile(3, 4), "default": -1,
        "-1": -1, "plain": "plain", "'plain' (default)": "plain", "GemmRunner Tile(m=1, n=2) (pinned)": Tile(1, 2),
    }  # fmt: skip
    for text, tactic in typed.items():
        succeed("pin", path, "linear", text)
        assert repr(pinned(path)) == repr(tactic)


MISTAKES = {
    ("liner", "fast"): "It has linear",
    ("linear", "slwo"): "linear has no tactic 'slwo'. It has 'broken'; 'slow'; Tile(m=1, n=2); default",
    ("linear", "Tile(m=1, n=3)"): "has no tactic Tile(m=1, n=3). It has 'broken'; 'slow'; Tile(m=1, n=2)",
    ("linear", "Tile(m=1)"): "needs exactly the fields m, n",
    ("linear", "Tile(1, 2)"): "each by its name",
    ("linear", "Tyle(1, 2)"): "has a class Tyle. It has Tile",
    ("linear", "broken"): "failed when linear was tuned, in 16x4096, 4096x4096 float16 (VerificationError: wrong)",
    ("linear", "open('x').read()", "--force"): "is not a plain value",
    ("linear", "(1,", "--force"): "write it as show prints it",
    ("linear", "[" * 99 + "]" * 99, "--force"): "nested too deeply",
    ("linear", "slow", "--bucket", "6x4096"): "has no bucket '6x4096'. It has 16x4096",
    ("linear", "slow", "--device", "A100"): "has no entry for the device",
    ("linear",): "either a TACTIC or --unpin",
}


def test_mistakes_are_explained_and_change_nothing(path):
    failure = {"runner": "GemmRunner", "tactic": "broken", "kind": "VerificationError", "message": "wrong"}
    before = saved(path, timed(tactic=Tile(1, 2), evidence={"failures": [failure], "listed": 4})).read_bytes()
    for arguments, explanation in MISTAKES.items():
        assert explanation in refusal("pin", path, *arguments)
    assert path.read_bytes() == before


def test_a_tactic_of_a_list_too_long_for_the_file_is_accepted_with_a_note(path):
    saved(path, timed(tactic={"BLOCK": 16}, others=(), evidence={"listed": 128}))
    assert "doesn't show that the op has this tactic" in succeed("pin", path, "linear", "{'BLOCK': 64}").out


def test_among_several_runners_the_tactic_must_name_one(path):
    runners = "GemmRunner(block=4)", "Other(a=1)"
    entry = timed(evidence={"others": [{"runner": "Other", "tactic": "slow"}]}, runner_versions=("", ""))
    saved(path, entry._replace(key=entry.key._replace(runners=runners)))
    assert '"GemmRunner slow" or "Other slow"' in refusal("pin", path, "linear", "slow")
    for text, shown in ("Other(a=1) 'slow'", "Other(a=1) 'slow'"), ("fast", "GemmRunner(block=4) 'fast'"):
        succeed("pin", path, "linear", text)
        assert picks(path) == [f"{shown} (pinned)"]


def test_the_narrowest_pin_holds_and_unpinning_brings_back_what_was_under_it(path):
    saved(path, timed(1, environment=A100), timed(1), timed(16))
    succeed("pin", path, "linear", "slow", "--bucket", "1x4096, 4096x4096 float16", "--device", "a100")
    assert "1 narrower pin still in force" in succeed("pin", path, "linear", "default").out
    succeed("pin", path, "linear", "fast", "--bucket", "16x4096")
    assert picks(path) == ["'slow' (pinned)", "default (pinned)", "'fast' (pinned)"]
    assert [entry.evidence.time_us for entry in served(path)] == [20.0, 20.0, 10.0]
    succeed("pin", path, "linear", "--unpin", "--bucket", "1x4096")
    assert picks(path) == ["default (pinned)", "default (pinned)", "'fast' (pinned)"]
    succeed("pin", path, "linear", "--unpin")
    assert picks(path) == ["'fast'"] * 3


def test_buckets_that_differ_only_in_a_repeated_flag_are_pinned_apart(path):
    flags = "float16, float16, True, False, False", "float16, float16, True, True, False"
    saved(path, *(timed()._replace(key=timed().key._replace(inputs=inputs)) for inputs in flags))
    short = "16x4096, 4096x4096 float16, True, False"
    assert "fits several" in refusal("pin", path, "linear", "slow", "--bucket", short)
    for index, shown in enumerate(json.loads(succeed("show", path, "--json").out)["entries"]):
        assert flags[index] in succeed("pin", path, "linear", "slow", "--bucket", shown["bucket"]).out
        assert [entry.key.inputs for entry in served(path) if entry.pin] == [flags[index]]
        assert succeed("show", path).out.count(shown["bucket"]) == 1  # in the table of pins
        succeed("pin", path, "linear", "--unpin", "--bucket", shown["bucket"])


def test_it_says_when_a_pin_also_covers_a_device_that_may_lack_the_tactic(path):
    saved(path, timed(), timed(tactic="ampere", environment=A100))
    assert "also holds on cuda: NVIDIA H100" in succeed("pin", path, "linear", "ampere").out
    assert "also holds" not in succeed("pin", path, "linear", "slow").out


def test_a_running_job_neither_drops_a_pin_nor_brings_one_back(path):
    writer = CacheWriter(saved(path, timed()), owns_file=False)
    writer.add([timed(tactic=-1, tuned_at_us=2**62)])
    succeed("pin", path, "linear", "slow")
    loaded = read_stored(path).pins
    writer.save([timed(32)])
    assert picks(path) == ["'slow' (pinned)"] * 2
    succeed("pin", path, "linear", "--unpin")
    writer.save([timed(64)], pins=loaded)
    assert picks(path) == ["default", "'fast'", "'fast'"]


def test_the_buckets_of_a_collective_ops_ranks_are_pinned_together(path):
    saved(path, *collective("a", (1, 2)), *collective("b", (4, 8)))
    succeed("pin", path, "linear", "ring", "--bucket", "1x4096")
    assert picks(path) == ["'ring' (pinned)"] * 2 + ["'b'"] * 2
    succeed("pin", path, "linear", "--unpin", "--bucket", "2x4096")
    assert picks(path) == ["'a'"] * 2 + ["'b'"] * 2
    first, second = collective("c", (16, 16))
    assert "several devices" in refusal(
        "pin", saved(path, first, second._replace(environment=A100)), "linear", "ring", "--device", "A100"
    )
