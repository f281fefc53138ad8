"""The command, with the engines' real kernels, launch code and loaders, in Triton's interpreter."""

import json
import os
import sys
from pathlib import Path

import pytest

from disttune.cli import main
from disttune.comm import Communicator
from disttune.integrations.moe import tuning
from tests.integrations.moe import package
from tests.launch.jobs import run, run_together

pytestmark = pytest.mark.skipif(not package.is_found(), reason="needs the engines' files, which make test fetches")

ENV = {"PYTHONPATH": package.python_path(), "TRITON_INTERPRET": 1, "PYTHONWARNINGS": "ignore"}
SIZES = ["--experts", "4", "--top-k", "2", "--hidden-size", "128", "--intermediate-size", "128"]
SCRIPTED = [sys.executable, "-m", "tests.integrations.moe.scripted", "moe", *SIZES, "-o", "my tables"]
FAST = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1, "num_warps": 4}
SLOW = FAST | {"BLOCK_SIZE_N": 32}
# Only the engine's own code runs here, as in a server that has the variable.
LOOK_UP = """
import json, sys, tests.integrations.moe.stand_ins
shapes, counts = ((4, 256, 128), (4, 128, 128), 2), (1, 3, 4, 5, 4096, 9000)
if sys.argv[1] == "vllm":
    from vllm.model_executor.layers.fused_moe.fused_moe import try_get_optimal_moe_config as find
    print(json.dumps([find(*shapes, "fp8_w8a8", count, block_shape=[128, 128]) for count in counts]))
else:
    from sglang.srt.layers.moe.moe_runner.triton_utils import try_get_optimal_moe_config as find
    print(json.dumps([find(*shapes, None, count, return_down_config=True) for count in counts]))
"""
IN_EACH_RANK = """
import os, tests.quick_start.sitecustomize
if "RANK" in os.environ:
    from tests.integrations.moe import scripted
    scripted.install()
"""


def looked_up(engine, folder, **env):
    return json.loads(run([sys.executable, "-c", LOOK_UP, engine], folder, **ENV, **env).splitlines()[-1])


def is_right_pick(config):
    """Of those that beat the default, the faster ones give wrong results."""
    return (config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"], config["num_warps"]) == (32, 256, 4)


def row_of(output, tokens):
    return next(" ".join(line.split()) for line in output.splitlines() if line.split()[:1] == [str(tokens)])


def test_the_layers_that_are_timed_are_right(tmp_path):
    commands = [[sys.executable, "-m", "tests.integrations.moe.agrees", engine] for engine in package.ENGINES]
    assert run_together(commands, tmp_path, **ENV).count("tokens: error") == 8


def test_two_ranks_make_a_table_that_vllm_loads_and_a_rerun_keeps(tmp_path):
    (tmp_path / "config.json").write_text('{"dtype": "float16"}')
    command = [*SCRIPTED, ".", "--engine", "vllm", "--dtype", "fp8", "--tokens", "1,4", "--max-trials", "12"]
    output, folder = run(["mpirun", "-n", "2", *command], tmp_path, **ENV), tmp_path / "my tables"
    assert output.count(f"export VLLM_TUNED_CONFIG_FOLDER='{folder}'") == 1
    assert row_of(output, 1).startswith("1 1000.0 us 1000.0 us 1.00x")
    assert row_of(output, 4).startswith("4 1000.0 us 500.0 us 2.00x 32x256x128")
    assert "unverified" not in output
    assert "3072, 4096 tokens: not tuned" in " ".join(output.split())
    path = folder / "E=4,N=128,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
    table, cache = json.loads(path.read_text()), (folder / "disttune-cache.json").read_bytes()
    assert list(map(int, table)) == list(tuning.TOKENS)
    assert [count for count, config in table.items() if config["BLOCK_SIZE_N"] == 256] == ["4"]
    assert is_right_pick(table["4"])
    served = looked_up("vllm", tmp_path, VLLM_TUNED_CONFIG_FOLDER=folder)
    assert served == [table[count] for count in ("1", "2", "4", "4", "4096", "4096")]

    # The table that the variable names is no default, and no shipped table.
    output = run(command, tmp_path, **ENV, VLLM_TUNED_CONFIG_FOLDER=folder)
    assert row_of(output, 4).startswith("4 1000.0 us 500.0 us 2.00x 32x256x128")
    assert (json.loads(path.read_text()), (folder / "disttune-cache.json").read_bytes()) == (table, cache)
    assert not list(folder.glob("*.old*"))


def test_ranks_that_the_command_starts_keep_the_users_table_and_its_untuned_rows(tmp_path):
    (folder := tmp_path / "my tables").mkdir()
    path, own = folder / "E=4,N=128,device_name=NVIDIA_H200.json", json.dumps({4: SLOW, 64: FAST, 9000: SLOW})
    path.write_text(own)
    Path(f"{path}.old1").write_text("older")
    (tmp_path / "sitecustomize.py").write_text(IN_EACH_RANK)
    env = ENV | {"PYTHONPATH": os.pathsep.join([str(tmp_path), ENV["PYTHONPATH"]])}
    flags = ["--engine", "vllm", "--dtype", "fp16", "--tokens", "4", "--max-trials", "12", "-n", "2"]
    output = run([sys.executable, "-m", "disttune", *SCRIPTED[3:], *flags], tmp_path, **env)
    assert "on 2 ranks" in output and output.count("beside it, as .old2") == 1
    assert [Path(f"{path}.old{number}").read_text() for number in (1, 2)] == ["older", own]
    table = json.loads(path.read_text())
    assert is_right_pick(table["4"])
    assert [table[count] for count in ("2", "64", "4096", "9000")] == [SLOW, FAST, FAST, SLOW]


def test_a_table_for_sglang_loses_nothing_of_those_that_it_ships(tmp_path):
    shipped, name = tmp_path / "shipped/configs/triton_3_1_0", "E=4,N=128,device_name=NVIDIA_H200"
    shipped.mkdir(parents=True)
    down = FAST | {"GROUP_SIZE_M": 7}
    table = {1: SLOW | {"GROUP_SIZE_M": 99}, 2: FAST, 4: SLOW, 8192: FAST}  # at 1, a shade slower than the default
    files = {name: table, f"{name}_down": {1: down}, "E=9,N=9,device_name=NVIDIA_H200": {}}
    users = "E=7,N=7,device_name=NVIDIA_H200"  # a shipped table for a later Triton would hide it
    for stem, table in (files | {"E=9,N=9,device_name=NVIDIA_H20": {}, users: {}, f"{users}_down": {}}).items():
        (shipped / f"{stem}.json").write_text(json.dumps(table))
    (tmp_path / "my tables/configs/triton_3_0_0").mkdir(parents=True)
    (tmp_path / f"my tables/configs/triton_3_0_0/{users}.json").write_text("{}")
    command = [*SCRIPTED, "--engine", "sglang", "--dtype", "fp16", "--tokens", "1,2,4", "--max-trials", "12"]
    output, folder = run(command, tmp_path, **ENV, MOE_SHIPPED=tmp_path / "shipped"), tmp_path / "my tables"
    assert f"export SGLANG_MOE_CONFIG_DIR='{folder}'" in output
    assert row_of(output, 2).endswith("200.0 us kept 16x256x64 1 4 -")
    printed = output[output.index("tokens    default") : output.index("Wrote")]
    assert max(map(len, printed.splitlines())) <= 100
    assert row_of(output, 4).startswith("4 1000.0 us 500.0 us 2.00x 1000.0 us 2.00x")
    own = folder / "configs/triton_3_6_0"
    assert sorted(path.stem for path in own.iterdir()) == [name, f"{name}_down"]
    assert {path.stem for path in (folder / "configs/triton_3_1_0").iterdir()} == set(files)
    pick = json.loads((own / f"{name}.json").read_text())["4"]
    assert is_right_pick(pick)
    served = [(up, own_down) for up, (own_down, _) in looked_up("sglang", tmp_path, SGLANG_MOE_CONFIG_DIR=folder)]
    assert served[0][0]["GROUP_SIZE_M"] != 99 and "kept" not in row_of(output, 1)
    assert served[1:] == [(FAST, down), (pick, pick), (pick, pick), (SLOW, down), (FAST, down)]


def test_no_table_is_written_where_the_budget_allows_no_pick(tmp_path):
    command = [*SCRIPTED, "--engine", "vllm", "--dtype", "fp16", "--tokens", "4", "--budget", "0"]
    assert "no table is written" in run(command, tmp_path, status=1, **ENV)
    assert not list(tmp_path.glob("*/E=*"))


@pytest.mark.parametrize(
    ("files", "has_gpu", "cause"),
    [
        (None, True, "vLLM isn't installed"),
        ("", False, "torch finds no NVIDIA GPU"),
        ("import a_missing_library", True, "vLLM can't be imported: ModuleNotFoundError"),
        ("__version__ = '9.0'", True, "the insides of vLLM 9.0 differ"),
    ],
)
def test_what_the_machine_lacks_gets_one_line(tmp_path, monkeypatch, capsys, files, has_gpu, cause):
    monkeypatch.setattr(sys, "path", [str(tmp_path)] + [p for p in sys.path if not Path(p, "vllm").exists()])
    monkeypatch.setattr("disttune.init", Communicator)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    if files is not None:
        (tmp_path / "vllm").mkdir()
        (tmp_path / "vllm/__init__.py").write_text(files)
    if has_gpu:
        monkeypatch.setattr(tuning, "find_gpu", lambda: ("cpu", 0))
    try:
        assert main(["moe", *SIZES, "--engine", "vllm", "-o", str(tmp_path / "tables")]) == 1
    finally:
        sys.modules.pop("vllm", None)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
