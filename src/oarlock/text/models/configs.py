"""The JSON files that stand beside a language model's weights."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import oarlock
from oarlock.text.readers.streams import read_whole
from oarlock.text.tokenizers import Pretrained, Tokenizer

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

CONFIG, GENERATION = "config.json", "generation_config.json"


def read_config(file: Path) -> dict[str, Any]:
    """Empty where there is no such file."""
    if not file.is_file():
        return {}
    try:
        config = json.loads(read_whole(file))
    except (ValueError, RecursionError) as error:
        raise oarlock.InputError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise oarlock.InputError(f"{file} should hold one JSON object.")
    return config


def changed(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge key by key. The rotary base is changed wherever the config has it."""
    merged = dict(config)
    if "rope_theta" in changes and config.get("rope_parameters"):
        merged["rope_parameters"] = config["rope_parameters"] | {
            "rope_theta": changes["rope_theta"]
        }
    if changes.get("rope_scaling") and config.get("rope_parameters"):
        merged.setdefault("rope_theta", merged["rope_parameters"].get("rope_theta"))
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = changed(merged[key], value) if is_nested else value
    return merged


def _write(file: Path, config: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def write_configs(
    folder: Path, config: Mapping[str, Any], generation: Mapping[str, Any], dtype: "torch.dtype"
) -> None:
    name = str(dtype).removeprefix("torch.")
    _write(folder / CONFIG, {**config, "dtype": name, "torch_dtype": name})
    if generation:
        _write(folder / GENERATION, generation)


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Also tells the configs that are there, or should be, where a text starts and stops."""
    tokenizer.save(folder)
    if not (config := read_config(folder / CONFIG)):
        return
    if config.get("model_type") == "qwen2" and not isinstance(tokenizer, Pretrained):
        log.warning(
            "AutoTokenizer would split text as Qwen2 does, and give other ids than in training. "
            "Load this export's tokenizer with transformers.PreTrainedTokenizerFast."
        )
    ids = {"bos_token_id": tokenizer.start, "eos_token_id": tokenizer.end_of_text}
    config |= {key: token for key, token in ids.items() if config.get(key) is None}
    generation = read_config(folder / GENERATION) or {key: config[key] for key in ids}
    known = generation.get("eos_token_id")
    stops = [n for n in (known if isinstance(known, list) else [known]) if isinstance(n, int)]
    if added := sorted(tokenizer.stops - set(stops)):
        generation["eos_token_id"] = [*stops, *added]
    _write(folder / CONFIG, config)
    _write(folder / GENERATION, generation)
