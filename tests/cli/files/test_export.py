import ast
import collections
import dataclasses
import enum
import json
import subprocess
import sys

import pytest
import torch

import disttune as product
from disttune.cache import Key, encode_tactic
from tests.cache.samples import ROOT, RUNNER
from tests.cli.files.caches import A100, UPGRADED, disttune, refusal, saved, succeed, timed
from tests.tuner.conftest import fresh_tuner  # noqa: F401

SMALL, MEDIUM, LARGE = ({"BM": size, "num_warps": 4} for size in (16, 64, 128))
Pair = collections.namedtuple("Pair", "m n")


class Order(enum.Enum):
    ROWS = 1


@dataclasses.dataclass(frozen=True)
class Tile:
    shape: Pair
    order: Order


def exported(path, *options):
    return json.loads(succeed("export", path, *options).out)


def configs(path, *options):
    """The arguments of each triton.Config, read without running anything."""
    calls = ast.parse(succeed("export", path, "--format", "triton", *options).out, mode="eval").body.elts
    assert {ast.unparse(call.func) for call in calls} == {"triton.Config"}
    return [(ast.literal_eval(c.args[0]), {k.arg: ast.literal_eval(k.value) for k in c.keywords}) for c in calls]


def with_key(entry, **changes):
    return entry._replace(key=entry.key._replace(**changes))


def kernel(m, n, tactic):
    return timed(tactic=tactic)._replace(key=Key("triton::a.f", (RUNNER,), (), "", f"key='M={m} N={n} float16*2'"))


def test_the_table_has_what_is_served_by_rising_size(tmp_path):
    path = saved(tmp_path / "c.json", timed(128, LARGE), timed(2, SMALL, others=[MEDIUM]), timed(16, SMALL))
    assert list(exported(path, "--op", "linear").items()) == [("2", SMALL), ("16", SMALL), ("128", LARGE)]
    succeed("pin", path, "linear", repr(MEDIUM), "--bucket", "2x4096")
    assert exported(path, "--format", "json") == {"2": MEDIUM, "16": SMALL, "128": LARGE}


def test_tactics_lose_their_tags(tmp_path):
    tactics = [Tile(Pair(1, 2), Order.ROWS), (0.5, None, True, "é\n", 2**60), -1]
    path = saved(tmp_path / "c.json", *(timed(size, tactic) for size, tactic in enumerate(tactics, 1)))
    tile = {"shape": {"m": 1, "n": 2}, "order": "ROWS"}
    assert exported(path) == {"1": tile, "2": [0.5, None, True, "é\n", 2**60], "3": -1}


@pytest.mark.parametrize("tactic", [float("inf"), {(1, 2): 3}])
def test_a_tactic_that_json_cant_hold_is_refused(tmp_path, tactic):
    assert "has no plain form" in refusal("export", saved(tmp_path / "c.json", timed(1), timed(2, tactic)))


def test_a_lone_bucket_is_named_by_the_size_that_was_tuned(tmp_path):
    assert exported(saved(tmp_path / "a.json", timed(16, evidence={"sizes": [[9, 16]]}))) == {"16": "fast"}
    assert exported(saved(tmp_path / "b.json", timed(16))) == {"*": "fast"}


def test_it_asks_which_op_device_and_key(tmp_path):
    entries = [timed(size, "h100") for size in (1, 2)] + [timed(size, "a100", environment=A100) for size in (1, 2)]
    entries += [with_key(timed(size, "bf16"), inputs="bfloat16") for size in (1, 2)]
    entries += [with_key(timed(size, "narrow"), shapes=((size, 4096), (512, 4096), ())) for size in (1, 2)]
    path = saved(tmp_path / "c.json", *entries, timed(op="other"), timed(environment=UPGRADED))
    assert "which op? Give --op with one of: linear; other" in refusal("export", path)
    assert "no op 'nope'" in refusal("export", path, "--op", "nope")
    assert "which device?" in refusal("export", path, "--op", "lin*", "--device", "h100")
    assert "no device 'tpu'. It has cuda: NVIDIA" in refusal("export", path, "--op", "linear", "--device", "tpu")
    assert exported(path, "--op", "linear", "--device", "a100") == {"1": "a100", "2": "a100"}

    options = "--op", "linear", "--device", "HBM3 (torch 2.11"
    keys = refusal("export", path, *options).strip().partition("which key? Give --key with a part of one of: ")[2]
    picks = {key: exported(path, *options, "--key", key)["2"] for key in keys.split("; ")}
    assert picks == {
        "nx4096, 4096x4096 bfloat16": "bf16",
        "nx4096, 512x4096 float16, float16, None": "narrow",
        "nx4096, 4096x4096 float16, float16, None": "h100",
    }
    assert exported(path, *options, "--key", "512")["1"] == "narrow"


def test_each_rank_with_picks_of_its_own_is_a_key(tmp_path):
    path = saved(tmp_path / "c.json", *(timed(size, rank, rank=rank) for size in (1, 2) for rank in (0, 1)))
    assert "which key?" in refusal("export", path)
    assert exported(path, "--key", "rank 1") == {"1": 1, "2": 1}


def test_picks_of_several_runners_make_no_table(tmp_path):
    entries = (with_key(timed(size, runner=name), runners=("A()", "B()")) for size, name in ((1, "A()"), (2, "B()")))
    path = saved(tmp_path / "c.json", *(entry._replace(runner_versions=("1", "1")) for entry in entries))
    assert "the picks use A; B" in refusal("export", path)


def test_an_op_with_only_a_pin_has_nothing_to_export(tmp_path):
    path = saved(tmp_path / "c.json", timed())
    succeed("pin", path, "new", "1", "--force")
    assert "no entries for new, only pins" in refusal("export", path, "--op", "new")


def test_doubtful_picks_are_named_beside_the_output(tmp_path):
    path = saved(tmp_path / "c.json", timed(1, complete=False), timed(2, evidence={"verified": False}), timed(4))
    status, out, err = disttune("export", path)
    assert (status, len(json.loads(out))) == (0, 3)
    assert err.splitlines() == ["disttune: unfinished: the picks for 1", "disttune: unverified: the picks for 2"]


def test_a_triton_kernels_size_is_in_its_key(tmp_path):
    path = saved(tmp_path / "c.json", *(kernel(m, n, {"BM": m + n}) for m in (1, 8, 64) for n in (512, 4096)))
    assert "key='M=n N=512 float16*2'; key='M=n N=4096 float16*2'" in refusal("export", path)
    assert exported(path, "--key", "N=512") == {str(m): {"BM": m + 512} for m in (1, 8, 64)}
    assert len(configs(path)) == 6
    assert len(configs(path, "--key", "N=512")) == 3


def test_a_config_has_tritons_options_apart(tmp_path):
    tactic = {"BM": 64, "num_stages": 3, "S": (1,), 'a"\n': "');x(", "F": 0.5, "num_warps": 8, "maxnreg": None, "#": 2}
    constants = {"BM": 64, "S": (1,), 'a"\n': "');x(", "F": 0.5}
    options = {"num_warps": 8, "num_stages": 3, "maxnreg": None}
    assert configs(saved(tmp_path / "c.json", timed(tactic=tactic))) == [(constants, options)]


def test_the_list_leaves_out_a_pick_that_another_all_but_equals(tmp_path):
    def sizes_listed(medium_us):
        close = timed(1, SMALL, 10.0)
        close.evidence.data["finalists"] += [
            {"runner": "GemmRunner", "tactic": encode_tactic(MEDIUM), "time_us": medium_us}
        ]
        path = saved(tmp_path / f"{medium_us}.json", close, timed(2, MEDIUM), timed(4, LARGE), timed(8, MEDIUM))
        return path, [constants["BM"] for constants, _ in configs(path)]

    assert sizes_listed(10.2)[1] == [64, 16, 128]
    path, sizes = sizes_listed(10.05)
    assert sizes == [64, 128]
    succeed("pin", path, "linear", repr(SMALL), "--bucket", "1x4096")
    assert ({"BM": 16}, {"num_warps": 4}) in configs(path)


def test_a_pick_without_named_values_is_no_config(tmp_path):
    path = saved(tmp_path / "c.json", timed(1, SMALL), timed(2, -1))
    assert "is default, but a triton.Config needs named values" in refusal("export", path, "--format", "triton")


def test_a_tuned_functions_default_is_spelled_out_and_torch_isnt_needed(tmp_path, fresh_tuner):  # noqa: F811
    @product.tunable(tactics=[SMALL, LARGE], dynamic={"x": 0})
    def double(x, *, tactic):
        if tactic == LARGE:
            raise MemoryError
        return x * 2

    with product.autotune(cache_path=tmp_path / "c.json"):
        double(torch.randn(4, 8))
    program = "import sys; sys.modules['torch'] = None; from disttune.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "export", tmp_path / "c.json"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, timeout=60).stdout
    assert json.loads(output) == {"1": SMALL, "2": SMALL, "4": SMALL}
    assert configs(tmp_path / "c.json") == [({"BM": 16}, {"num_warps": 4})]
