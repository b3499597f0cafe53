"""The configs and the tokenizer that stand beside an exported language model's weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import oarlock
from oarlock.text.models.configs import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    import_transformers,
    read_json,
)
from oarlock.text.tokenizers import Pretrained, Tokenizer

_PROBE = "In 2024 we'LL sell 12345 boats.\n\n  Café  cafe\u0301 (\u732b)\t"
_OWN_CLASS = "from transformers import PreTrainedTokenizerFast as Tokenizer  # noqa: F401\n"


def _write(file: Path, config: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def write_config(folder: Path, config: Mapping[str, Any], dtype: torch.dtype) -> None:
    name = str(dtype).removeprefix("torch.")
    _write(folder / CONFIG_FILE, {**config, "dtype": name, "torch_dtype": name})


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Also tells the configs that are there, or should be, where a text starts and stops."""
    tokenizer.save(folder)
    if not (config := read_json(folder / CONFIG_FILE)):
        return
    ids = {"bos_token_id": tokenizer.start, "eos_token_id": tokenizer.end_of_text}
    text = config.get("text_config") or config
    text |= {key: token for key, token in ids.items() if text.get(key) is None}
    generation = read_json(folder / GENERATION_CONFIG_FILE) or {key: text[key] for key in ids}
    known = generation.get("eos_token_id")
    stops = [n for n in (known if isinstance(known, list) else [known]) if isinstance(n, int)]
    if added := sorted(tokenizer.stops - set(stops)):
        generation["eos_token_id"] = [*stops, *added]
    _write(folder / CONFIG_FILE, config)
    _write(folder / GENERATION_CONFIG_FILE, generation)
    if not isinstance(tokenizer, Pretrained):
        # The export of a model that was trained from scratch needs no library.
        if config.get("model_type") == "qwen2":
            _keep_own_class(folder)
    elif not _gives_the_same_ids(folder, tokenizer):
        _keep_own_class(folder)
        if not _gives_the_same_ids(folder, tokenizer):
            raise oarlock.InputError(
                f"Beside a {config.get('model_type')} model, AutoTokenizer would give other ids "
                "than this tokenizer does. Export the weights alone, with --plain."
            )


def _gives_the_same_ids(folder: Path, tokenizer: Pretrained) -> bool:
    try:
        loaded = import_transformers().AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False
        )
    except Exception:  # The class that it chooses may want files of its own.
        return False
    return bool(
        loaded.encode(_PROBE, add_special_tokens=False) == tokenizer.encode(_PROBE).tolist()
    )


def _keep_own_class(folder: Path) -> None:
    """For some models `AutoTokenizer` takes their usual class, unless the files have an `auto_map`.

    That class would split text its own way. The map's module is run only under `trust_remote_code`.
    """
    config = read_json(folder / "tokenizer_config.json")
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["auto_map"] = {"AutoTokenizer": [None, "tokenization.Tokenizer"]}
    _write(folder / "tokenizer_config.json", config)
    (folder / "tokenization.py").write_text(_OWN_CLASS, "utf-8")
