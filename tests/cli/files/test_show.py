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
        "op, bucket and pick time gain",
        "linear for 16x4096, 4096x4096 float16",
        "'slow' 10.0 us 2.00x",
        "",
        "cuda: NVIDIA H100 80GB HBM3 (torch 2.11.0, cuda 13.0)",
        "op, bucket and pick time gain",
        "linear for 4096x4096 float16",
        "2x4096 default rank 1, unfinished 20.0 us 1.00x",
        "16x4096 'fast' 10.0 us 2.00x",
        "",
        "3 entries for 1 op.",
    ]


KERNEL = "triton::fla.ops.common.chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64"
FLAGS = "USE_G=True USE_GK=False USE_INITIAL_STATE=False STORE_FINAL_STATE=False TRANSPOSE_STATE=False"
CONFIG = {"BLOCK_SIZE_M": 128, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 8, "num_warps": 8}


def keyed(entry, **fields):
    return entry._replace(key=entry.key._replace(**fields))


def test_long_names_fit_whole_and_a_row_can_be_pinned_as_it_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kernel = timed(tactic=CONFIG, op=KERNEL, evidence={"default_us": None, "typical_us": 15.0})
    keys = (f"key='H={heads} K=128 {FLAGS} bfloat16*4 float32'" for heads in (16, 32))
    layouts = "float16, float16", "float16, float16 order 1>0", "float16 order 0>2>1, float16"
    entries = [keyed(kernel, shapes=(), inputs="", options=key) for key in keys]
    path = saved(tmp_path / "disttune-cache.json", *entries, *(keyed(timed(), inputs=text) for text in layouts))
    lines = succeed("show").out.splitlines()
    assert max(map(len, lines)) <= 100
    assert [" ".join(line.split()) for line in lines[2:-2]] == [
        "linear for 16x4096, 4096x4096",
        "float16 dim_order=(0,2,1), float16 'fast' 10.0 us 2.00x",
        "float16 'fast' 10.0 us 2.00x",
        "float16, float16 transposed 'fast' 10.0 us 2.00x",
        KERNEL,
        "for K=128 USE_G=True USE_GK=False USE_INITIAL_STATE=False STORE_FINAL_STATE=False",
        "TRANSPOSE_STATE=False bfloat16*4 float32",
        "H=16 BLOCK_SIZE_M=128 BLOCK_SIZE_N=256 BLOCK_SIZE_K=64 GROUP_SIZE_M=8 10.0 us 1.50x*",
        "num_warps=8",
        "H=32 BLOCK_SIZE_M=128 BLOCK_SIZE_N=256 BLOCK_SIZE_K=64 GROUP_SIZE_M=8 10.0 us 1.50x*",
        "num_warps=8",
        "* over the median candidate, since the op has no default",
    ]
    for op, tactic, bucket in (
        (KERNEL, " ".join(f"{name}={value}" for name, value in CONFIG.items()), "H=32"),
        ("linear", "slow", "float16"),
    ):
        succeed("pin", path, op, tactic, "--bucket", bucket)
    assert {(e.key.inputs, e.key.options[:9]) for e in served(path) if e.pin} == {("", "key='H=32"), (layouts[0], "")}
    assert "transposed" in succeed("pin", path, "linear", "slow", "--bucket", "float16 order 1>0").out
    assert " {'BM': 1, 'mode': 'a b'}." in succeed("pin", path, KERNEL, "BM=1 mode='a b'", "--force").out
    assert max(map(len, succeed("show").out.splitlines())) <= 100
    assert "BLOCK_SIZE_M" in disttune("export", "--op", KERNEL, "--format", "triton").out
    assert disttune("report").status == 0 and (tmp_path / "disttune-report.html").exists()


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
