"""Where tp_engine.py's model comes from: a folder, the Hugging Face hub, or a config with random weights."""

import contextlib
import functools
import json
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

DEFAULT_MODEL, DEFAULT_SHAPE = "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-135m"
SHAPES = {
    DEFAULT_SHAPE: {
        "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
        "num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True,
    },
    "llama-8b": {
        "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192,
    },
}  # fmt: skip
SHARD_INDEX = "model.safetensors.index.json"
VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
OPTIONAL_FILES = [
    "generation_config.json", *VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja",
]  # fmt: skip
HUB_PATIENCE_S = 5

transformers.logging.disable_progress_bar()  # every rank would draw its own


@dataclass
class Source:
    config: Any
    folder: str | None = None  # without one, the weights are random
    tokenizer: Any = None  # without one, a text's bytes are its tokens

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        """The whole model. A checkpoint stays on the CPU, so that only a rank's share has to fit its GPU."""
        if self.folder is not None:
            return AutoModelForCausalLM.from_pretrained(self.folder, dtype=dtype)
        torch.manual_seed(0)
        with device:
            return AutoModelForCausalLM.from_config(self.config, dtype=dtype).eval()

    def encode(self, text: str) -> list[int]:
        if self.tokenizer is None:
            return [byte % self.config.vocab_size for byte in os.fsencode(text)]
        if self.tokenizer.chat_template is None:
            return self.tokenizer.encode(text)
        chat = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]

    def decode(self, tokens: list[int]) -> str:
        return str(tokens) if self.tokenizer is None else self.tokenizer.decode(tokens, skip_special_tokens=True)


def random_weights(shape: str) -> Source:
    if shape not in SHAPES and not os.path.exists(shape):
        raise SystemExit(f"{shape!r} is neither a config file nor one of {', '.join(SHAPES)}")
    config = AutoConfig.for_model("llama", **SHAPES[shape]) if shape in SHAPES else AutoConfig.from_pretrained(shape)
    # With smaller weights a model repeats one token, and a wrong engine would pass the check.
    config.initializer_range = 2 * config.hidden_size**-0.5
    config.eos_token_id = None
    return Source(config)


def pretrained(name: str) -> Source:
    """Raises OSError or ValueError if the model isn't to be had."""
    folder = name if os.path.isdir(name) else download(name)
    if not any(Path(folder).glob("*.safetensors")):
        raise FileNotFoundError(f"{folder} has no .safetensors file")
    tokenizer = AutoTokenizer.from_pretrained(folder) if has_tokenizer(folder) else None
    return Source(AutoConfig.from_pretrained(folder), folder, tokenizer)


def has_tokenizer(folder: str) -> bool:
    """From a config alone, transformers would build an empty one."""
    return any(Path(folder, file).exists() for file in VOCABULARIES)


def download(name: str) -> str:
    try:
        folder = fetch_files(name, ask_hub(name))
    except Exception as error:  # which ones depends on the hub's HTTP client
        return find_cached(name, f"the download failed: {error}")
    # Only now may "main" lead the cache here, or a failure would hide an older commit that is whole.
    with contextlib.suppress(Exception):
        huggingface_hub.hf_hub_download(name, "config.json")
    return folder


def find_cached(name: str, problem: str) -> str:
    try:
        folder = fetch_files(name, None)
    except (OSError, ValueError, EntryNotFoundError) as error:
        raise OSError(f"it isn't a folder or in the hub's cache, and {problem}") from error
    if not has_tokenizer(folder):  # another program may have fetched only weights
        raise OSError(f"its copy in {folder} has no tokenizer, and {problem}")
    return folder


def fetch_files(name: str, commit: str | None) -> str:
    """Each by its name, since not every mirror can list a model's files. Without a commit, it takes the cached ones."""
    from_cache = commit is None
    fetch = functools.partial(huggingface_hub.hf_hub_download, name, local_files_only=from_cache)
    folder = Path(fetch("config.json", revision=commit)).parent
    fetch = functools.partial(fetch, revision=folder.name)

    def fetch_if_present(file: str) -> str | None:
        try:
            return fetch(file)
        except EntryNotFoundError as error:
            if not from_cache and not is_404(error):
                raise
            return None

    for file in OPTIONAL_FILES:
        fetch_if_present(file)
    # The weights come last, so that an interrupted download doesn't look whole.
    if fetch_if_present("model.safetensors") is None:
        for file in sorted(set(json.loads(Path(fetch(SHARD_INDEX)).read_bytes())["weight_map"].values())):
            fetch(file)
    return str(folder)


def is_404(error: Exception) -> bool:
    """A mirror's 404 may lack the hub's error code. The client then raises as for a lost connection, with a cause."""
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    return any(response is not None and response.status_code == 404 for response in responses)


def ask_hub(name: str) -> str:
    """The model's newest commit. It asks on a thread, as the client's timeouts leave out retries and name look-ups."""
    answers: list[str | OSError] = [OSError(f"no answer in {HUB_PATIENCE_S} s")]

    def ask() -> None:
        try:
            found = huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"))
            answers.append(found.commit_hash or "main")
        except Exception as error:
            answers.append(OSError(f"{type(error).__name__}: {error}".splitlines()[0]))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(HUB_PATIENCE_S)
    if isinstance(answer := answers[-1], OSError):
        raise answer
    return answer
