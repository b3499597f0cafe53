"""The model that a config.json describes. Its weights come through `init_from`."""

import hashlib
import json
import re
from typing import Any

from torch import nn

import oarlock
from oarlock.text.models import families
from oarlock.text.models.auxiliary import Auxiliary
from oarlock.text.models.configs import (
    CONFIG,
    changed,
    load_config,
    load_generation_config,
    read_json,
)
from oarlock.text.models.decoder import Decoder
from oarlock.text.models.foreign import CausalLM, CausalLMWithAuxiliary

# The rotary table grows with the length, so it is only longer than this for data that is.
_AMPLE_LENGTH = 2**15
# Entries of a config that leave the logits in evaluation as they are.
_OF_TRAINING = re.compile(r"dropout|pdrop|_implementation$|_token_id$|loss|router_logits|use_cache")
_OF_THE_FILES = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")


def language_model(
    source: str,
    length: int | None = None,
    native: bool | None = None,
    config: dict[str, Any] | None = None,
) -> nn.Module:
    """A pretrained causal language model.

    From a hub name or folder: the native decoder for its families, else that of `transformers`.

    `length` is that of the training sequences. `config` replaces entries of config.json.
    """
    folder = oarlock.model_folder(source)
    described = read_json(folder / CONFIG)
    if not isinstance(described.get("model_type"), str):
        raise oarlock.InputError(
            f"{source} has no {CONFIG} with a model_type. To start from a run, export it first."
        )
    meaningful = {key: value for key, value in described.items() if key not in _OF_THE_FILES}
    fingerprint = hashlib.sha256(json.dumps(meaningful, sort_keys=True).encode()).hexdigest()
    made = changed(load_config(folder), config or {})
    generation = load_generation_config(folder, made)
    _follow_changes(generation, config or {})
    model: Decoder | CausalLM
    if described["model_type"] in families.FAMILIES if native is None else native:
        try:
            arguments = families.arguments_of(made.to_dict())
        except oarlock.InputError as error:
            raise oarlock.InputError(
                f"the native decoder would not compute what {source} does: in {CONFIG}, {error}. "
                "To train the transformers model as it is, add model.native=false."
            ) from None
        arguments["length"] = min(arguments["length"], max(length or 0, _AMPLE_LENGTH))
        model = Decoder(**arguments, init_std=made.initializer_range)
        model.configs = made, generation
        model.embed.padding_idx = _padding_row(made)
        model.reset_parameters()
    else:
        try:
            model = (CausalLMWithAuxiliary if Auxiliary(made) else CausalLM)(made, generation)
        except oarlock.InputError:
            raise
        except Exception as error:  # Each of its models checks a config in a way of its own.
            raise oarlock.InputError(
                f"transformers cannot build {source} from its {CONFIG}. "
                f"{type(error).__name__}: {error}"
            ) from error
    if length is not None and length > model.length:
        raise oarlock.InputError(
            f"sequences have {length} tokens, but {source} attends to {model.length} at most. "
            "Shorten them with vars.length."
        )
    vars(model)["fingerprint"] = fingerprint
    stops = generation.eos_token_id
    vars(model)["stops"] = {*(stops if isinstance(stops, list) else [stops])} - {None}
    vars(model)["adapter_config"] = {"task_type": "CAUSAL_LM"}
    vars(model)["config_changes"] = [k for k in config or () if not _OF_TRAINING.search(k)]
    return model


def _follow_changes(generation: Any, changes: dict[str, Any]) -> None:
    for key in changes.keys() & {"bos_token_id", "eos_token_id", "pad_token_id"}:
        setattr(generation, key, changes[key])


def _padding_row(config: Any) -> int | None:
    """The library gives this token's embedding no gradient as an input."""
    row = config.pad_token_id
    return row % config.vocab_size if isinstance(row, int) and row < config.vocab_size else None
