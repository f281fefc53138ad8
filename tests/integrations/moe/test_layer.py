"""From a model's config.json to a layer's sizes, and what the command refuses before it needs a GPU."""

import json
import sys
import types

import pytest
import torch

from disttune.cli import main
from disttune.cli.moe import layer_in, parser_for
from disttune.integrations.moe import tuning
from disttune.integrations.moe.layer import Layer
from disttune.integrations.moe.operands import draw_routes

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2, "hidden_size": 4096, "intermediate_size": 14336}
QWEN = {"num_experts": 128, "num_experts_per_tok": 8, "hidden_size": 2048, "intermediate_size": 6144}
QWEN |= {"moe_intermediate_size": 768}
QWEN_NEXT = QWEN | {"architectures": ["Qwen3NextForCausalLM"], "shared_expert_intermediate_size": 768}
DEEPSEEK = {"architectures": ["DeepseekV3ForCausalLM"], "n_routed_experts": 256, "n_shared_experts": 1, **FP8}
DEEPSEEK |= {"num_experts_per_tok": 8, "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048}
BLOCK = 128, 128


def arguments_for(folder, config, flags):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return [str(folder), "--engine", *flags.split(), "-o", str(folder / "tables")]


def layer_for(arguments):
    return layer_in(parser_for("disttune moe").parse_args(arguments))


@pytest.mark.parametrize(
    ("config", "flags", "layer", "experts"),
    [
        (MIXTRAL | {"torch_dtype": "float16"}, "vllm --tp 2", Layer(8, 2, 4096, 7168, "float16"), 8),
        (QWEN, "vllm --tp 4", Layer(128, 8, 2048, 192), 128),
        ({"text_config": QWEN, **FP8}, "vllm --tp 4 --ep 4", Layer(128, 8, 2048, 768, block=BLOCK, ep=4), 32),
        (QWEN, "sglang --tp 4 --ep 2 --dtype fp8", Layer(128, 8, 2048, 384, block=BLOCK, ep=2), 64),
        (DEEPSEEK, "vllm --tp 8", Layer(256, 8, 7168, 256, block=BLOCK), 256),
        (DEEPSEEK, "sglang --tp 8", Layer(256, 8, 7168, 256, block=BLOCK, shared_experts=1), 257),
        (DEEPSEEK, "sglang --tp 8 --shared-experts 0 --dtype bf16", Layer(256, 8, 7168, 256), 256),
        (
            DEEPSEEK | {"architectures": ["DeepseekV32ForCausalLM"]},
            "sglang",
            Layer(256, 8, 7168, 2048, block=BLOCK),
            256,
        ),
        (QWEN_NEXT, "sglang --tp 4", Layer(128, 8, 2048, 192, shared_experts=1), 129),
        (QWEN_NEXT, "vllm --tp 4", Layer(128, 8, 2048, 192), 128),
        (QWEN | FP8, "vllm --tp 4 --block-shape 64,64", Layer(128, 8, 2048, 192, block=(64, 64)), 128),
        (DEEPSEEK, "sglang --tp 8 --ep 8", Layer(256, 8, 7168, 2048, block=BLOCK, ep=8), 32),
        ({"hidden_size": 64}, "vllm --experts 6 --top-k 1 --intermediate-size 32", Layer(6, 1, 64, 32), 6),
    ],
)
def test_a_layers_sizes(tmp_path, config, flags, layer, experts):
    assert layer_for(arguments_for(tmp_path, config, flags)) == layer
    assert layer.local_experts == experts


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_hub_name_gives_only_its_config_in_any_encoding(tmp_path, monkeypatch, encoding):
    (path := tmp_path / "saved.json").write_text(json.dumps(QWEN, indent=1), encoding, newline="\r\n")
    files = {("Qwen/Qwen3-30B-A3B", "config.json"): path}
    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=lambda *key: files[key]))
    assert layer_for(["Qwen/Qwen3-30B-A3B", "--engine", "vllm"]) == Layer(128, 8, 2048, 768)
    assert main(["moe", "Qwen/Other", "--engine", "vllm"]) == 2


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({"hidden_size": 64, "num_experts": 0}, "vllm", "the model has no experts"),
        ("{", "vllm", "isn't JSON"),
        ("[]", "vllm", "isn't a model's config"),
        (QWEN | {"hidden_size": "2048"}, "vllm", "hidden_size is '2048', and not a size: pass --hidden-size"),
        (QWEN, "vllm --tp 5", "--tp 5 doesn't divide"),
        (QWEN, "sglang --ep 3", "--ep 3 doesn't divide"),
        (QWEN, "vllm --tp 4 --ep 2", "--ep must be 1, or from 4 up"),
        (QWEN, "vllm --top-k 200", "can't go to 200 of 128"),
        (QWEN | FP8, "vllm --tp 4", "192x2048, which isn't whole FP8 blocks"),
        (QWEN | {"quantization_config": {"quant_method": "awq"}}, "vllm", "quantised with 'awq'"),
        (QWEN | {"quantization_config": {"quant_method": "fp8"}}, "vllm", "FP8 without blocks"),
        (QWEN, "vllm --block-shape 128", "two sides"),
        (QWEN, "vllm --block-shape 48,48", "each 32, 64, 128 or 256"),
        (QWEN, "vllm --tokens 1,x", "'x' isn't an int"),
    ],
)
def test_a_model_that_cant_be_tuned_gets_one_line(tmp_path, capsys, config, flags, cause):
    assert main(["moe", *arguments_for(tmp_path, config, flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not (tmp_path / "tables").exists()


def test_routes_are_uneven_and_reach_this_gpu():
    ids = draw_routes(Layer(128, 8, 64, 64), 4096).ids
    assert all(len(set(row)) == 8 for row in ids.tolist())
    assert round(int(torch.bincount(ids.flatten()).max()) / (4096 * 8 / 128)) == 6
    assert draw_routes(Layer(4096, 1, 64, 64, ep=4096), 1).ids.tolist() == [[0]]
    shared = draw_routes(Layer(8, 2, 64, 64, shared_experts=1), 50).ids
    assert shared[:, :2].unique().tolist() == list(range(1, 9))
    assert shared[:, 2].unique().tolist() == [0]


def test_no_step_spans_two_fp8_scales():
    point = {name: values[0] for name, values in tuning.PARAMETERS.items()} | {"BLOCK_SIZE_K": 256}
    assert point in tuning.space_for(Layer(8, 2, 256, 256), 232_448, 1)
    assert point not in tuning.space_for(Layer(8, 2, 256, 256, block=BLOCK), 232_448, 1)
