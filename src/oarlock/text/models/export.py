"""Writes the configs and the tokenizer that go beside the weights of an exported language model."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

import oarlock
from oarlock.text.models.configs import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    import_transformers,
    read_json,
)
from oarlock.text.tokenizers import Pretrained, Tokenizer

# Tokenizers differ most in how they split digits, contractions, spaces and accents.
_PROBE_TEXT = "In 2024 we'LL sell 12345 boats.\n\n  Café  cafe\u0301 (\u732b)\t"
_GENERIC_CLASS_MODULE = (
    "from transformers import PreTrainedTokenizerFast as Tokenizer  # noqa: F401\n"
)


def write_config(folder: Path, config: Mapping[str, object], dtype: torch.dtype) -> None:
    """Writes `config.json`, with the weights' dtype under both its newer and its older key."""
    name = str(dtype).removeprefix("torch.")
    _write_json(folder / CONFIG_FILE, {**config, "dtype": name, "torch_dtype": name})


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Saves a tokenizer into an export.

    If the export has a `config.json`, this also adds the tokenizer's special tokens to the configs,
    and makes sure that `AutoTokenizer` will give the ids that the model was trained on.
    """
    tokenizer.save(folder)
    config = read_json(folder / CONFIG_FILE)
    if not config:
        return
    special_ids = {"bos_token_id": tokenizer.start, "eos_token_id": tokenizer.end_of_text}
    text_config = config.get("text_config") or config
    for key, token in special_ids.items():
        if text_config.get(key) is None:
            text_config[key] = token
    generation = read_json(folder / GENERATION_CONFIG_FILE)
    if not generation:
        generation = {key: text_config[key] for key in special_ids}
    stops = stop_tokens(generation.get("eos_token_id"))
    missing = sorted(tokenizer.stops - set(stops))
    if missing:
        generation["eos_token_id"] = [*stops, *missing]
    _write_json(folder / CONFIG_FILE, config)
    _write_json(folder / GENERATION_CONFIG_FILE, generation)
    _ensure_same_ids(folder, tokenizer, config.get("model_type"))


def stop_tokens(eos_token_id: object) -> list[int]:
    """Returns the ids in a config's `eos_token_id`, which may be one id, a list of them or None."""
    tokens = eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]
    return [token for token in tokens if isinstance(token, int)]


def _ensure_same_ids(folder: Path, tokenizer: Tokenizer, model_type: str | None) -> None:
    """Makes sure that `AutoTokenizer` gives this tokenizer's ids when it loads the folder.

    For some values of `model_type`, `AutoTokenizer` ignores the class that the tokenizer's files
    name. It uses that model's usual tokenizer class instead, which may split text differently.
    """
    if not isinstance(tokenizer, Pretrained):
        # A model that was trained from scratch must export without `transformers`, so loading is
        # not tried here. Among the native decoder's families, only Qwen2 has the problem.
        if model_type == "qwen2":
            _force_generic_class(folder)
    elif not _loads_with_same_ids(folder, tokenizer):
        _force_generic_class(folder)
        if not _loads_with_same_ids(folder, tokenizer):
            raise oarlock.InputError(
                f"Beside a {model_type} model, AutoTokenizer would give other ids "
                "than this tokenizer does. Export the weights alone, with --plain."
            )


def _loads_with_same_ids(folder: Path, tokenizer: Pretrained) -> bool:
    try:
        auto_class = import_transformers().AutoTokenizer
        loaded = auto_class.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # The class that it chooses may need files that this tokenizer has not.
        return False
    expected = tokenizer.encode(_PROBE_TEXT).tolist()
    return bool(loaded.encode(_PROBE_TEXT, add_special_tokens=False) == expected)


def _force_generic_class(folder: Path) -> None:
    """Makes `AutoTokenizer` load `tokenizer.json` as it is, whatever the type of model.

    `AutoTokenizer` does that if `tokenizer_config.json` has an `auto_map`, so one is added. The
    module that the map names is run only under `trust_remote_code`, and gives the same generic
    class, `PreTrainedTokenizerFast`.
    """
    config = read_json(folder / "tokenizer_config.json")
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["auto_map"] = {"AutoTokenizer": [None, "tokenization.Tokenizer"]}
    _write_json(folder / "tokenizer_config.json", config)
    (folder / "tokenization.py").write_text(_GENERIC_CLASS_MODULE, "utf-8")


def _write_json(file: Path, config: Mapping[str, object]) -> None:
    file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
