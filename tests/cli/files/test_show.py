import json
import os
import subprocess
import sys

import pytest

from disttune.cache import Evidence
from tests.cache.samples import ROOT, make_entry
from tests.cli.files.caches import A100, disttune, refusal, saved, served, succeed, timed


def test_the_table_has_a_part_for_each_device(tmp_path):
    entries = timed(16), timed(2, -1, 20.0, rank=1, complete=False), timed(16, "slow", environment=A100)
    assert succeed("show", saved(tmp_path / "c.json", *entries)).lines == [
        "cuda: NVIDIA A100 (torch 2.11.0, cuda 13.0)",
        "op bucket pick time gain",
        "linear 16x4096, 4096x4096 float16 'slow' 10.0 us 2.00x",
        "",
        "cuda: NVIDIA H100 80GB HBM3 (torch 2.11.0, cuda 13.0)",
        "op bucket pick time gain notes",
        "linear 2x4096, 4096x4096 float16 default 20.0 us 1.00x rank 1, unfinished",
        "linear 16x4096, 4096x4096 float16 'fast' 10.0 us 2.00x",
        "",
        "3 entries for 1 op.",
    ]


def test_json_and_the_filter(tmp_path):
    path = saved(tmp_path / "c.json", *(timed(op=op) for op in ("attn.q", "attn.k", "mlp[0]")))
    succeed("pin", path, "mlp[0]", "slow")
    shown = json.loads(succeed("show", path, "--json", "--op", "mlp[0]", "--op", "*.q").out)
    picks = [
        (entry["op"], entry["pick"], entry["pinned"], entry["gain"], entry["tactic"]) for entry in shown["entries"]
    ]
    assert picks == [("attn.q", "'fast'", False, 2.0, "fast"), ("mlp[0]", "'slow'", True, 1.0, "fast")]
    assert [(pin["op"], pin["tactic"]) for pin in shown["pins"]] == [("mlp[0]", "slow")]
    assert "It has attn.k; attn.q; mlp[0]" in refusal("show", path, "--op", "attn")


ODD = "a\nb\x1b[2J\x9b\u202e\u2028\ud800"
JUNK = [None, True, -1, 10**400, ODD, [None, ODD, {}, {"runner": 1}], {"dict": 3}, {"float": "\n1"}]


@pytest.mark.parametrize("junk", JUNK, ids=range(len(JUNK)))
def test_names_stay_text_and_evidence_can_hold_anything(tmp_path, junk):
    item = {"runner": ODD, "tactic": junk, "time_us": junk, "kind": junk, "message": junk}
    names = "time_us", "margin_us", "default_us", "verified", "listed", "default_tactic", "finalists", "failures"
    entries = [
        make_entry(size, ODD, -1, evidence=Evidence(dict.fromkeys(names, value)), environment=A100._replace(device=ODD))
        for size, value in ((1, junk), (2, [item]))
    ]
    odd, other = saved(tmp_path / "odd.json", *entries), saved(tmp_path / "other.json", timed(1, op=ODD))
    outcomes = [
        disttune("pin", odd, ODD, "what"),
        succeed("pin", odd, ODD, repr(ODD), "--force"),
        succeed("show", odd),
        disttune("diff", other, odd),
        succeed("merge", odd, other, "-o", tmp_path / "both.json"),
    ]
    for _, out, err in outcomes:
        assert all(line.isprintable() and not line.startswith("b") for line in (out + err).split("\n"))
    assert r"a\nb\x1b[2J\x9b\u202e\u2028\ud800" in outcomes[2].out
    shown = json.loads(succeed("show", odd, "--json").out, parse_constant=pytest.fail)
    assert [entry["op"] for entry in shown["entries"]] == [entry.key.op for entry in served(odd)] == [ODD] * 2


def test_the_commands_need_no_torch_and_are_quiet_on_a_closed_pipe(tmp_path):
    source = """if True:
        import sys
        from disttune.cli import main
        a, b = sys.argv[1:]
        commands = ["show", a], ["merge", a, "-o", b], ["pin", b, "linear", "slow"], ["diff", a, b], ["--help"]
        assert [main(command) for command in commands] == [0, 0, 0, 1, 0] and "torch" not in sys.modules
    """
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", source, saved(tmp_path / "a.json", timed()), tmp_path / "b.json"]
    with open(writer, "wb") as closed:
        done = subprocess.run(command, cwd=ROOT, stdout=closed, stderr=subprocess.PIPE, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
