"""The model that a config.json describes. Its weights come through `init_from`.

Fits a pretrained model's embedding and head to a tokenizer that has other tokens.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import oarlock
from oarlock.text.models import families
from oarlock.text.models.auxiliary_loss import AuxiliaryLoss
from oarlock.text.models.causal_lm import CausalLM, CausalLMWithAuxiliary
from oarlock.text.models.configs import (
    CONFIG_FILE,
    load_config,
    load_generation_config,
    override_config,
    read_json,
)
from oarlock.text.models.decoder import Decoder
from oarlock.text.tokenizers import Pretrained, Tokenizer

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
    described = read_json(folder / CONFIG_FILE)
    if not isinstance(described.get("model_type"), str):
        raise oarlock.InputError(
            f"{source} has no {CONFIG_FILE} with a model_type. To start from a run, export it first."
        )
    meaningful = {key: value for key, value in described.items() if key not in _OF_THE_FILES}
    fingerprint = hashlib.sha256(json.dumps(meaningful, sort_keys=True).encode()).hexdigest()
    made = override_config(load_config(folder), config or {})
    generation = load_generation_config(folder, made)
    _follow_changes(generation, config or {})
    model: Decoder | CausalLM
    if described["model_type"] in families.FAMILIES if native is None else native:
        try:
            arguments = families.decoder_arguments(made.to_dict())
        except oarlock.InputError as error:
            raise oarlock.InputError(
                f"the native decoder would not compute what {source} does: in {CONFIG_FILE}, {error}. "
                "To train the transformers model as it is, add model.native=false."
            ) from None
        arguments["length"] = min(arguments["length"], max(length or 0, _AMPLE_LENGTH))
        model = Decoder(**arguments, init_std=made.initializer_range)
        model.configs = made, generation
        model.embed.padding_idx = _padding_row(made)
        model.reset_parameters()
    else:
        try:
            model = (CausalLMWithAuxiliary if AuxiliaryLoss(made) else CausalLM)(made, generation)
        except oarlock.InputError:
            raise
        except Exception as error:  # Each of its models checks a config in a way of its own.
            raise oarlock.InputError(
                f"transformers cannot build {source} from its {CONFIG_FILE}. "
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


# Rows that training never told apart are this near each other, as a share of their length.
_NEAR = 0.1
_MOST_SPARE_ROWS = 512

Read = Callable[[str, Sequence[int]], Tensor]


def fit_vocabulary(model: Any, tokenizer: Tokenizer) -> None:
    """Adds the rows that the model lacks, and tells a run with LoRA which rows it has to train."""
    layers = model.vocabulary_layers()
    rows = len(layers[0].weight)
    if tokenizer.size > rows:
        _grow(layers, rows, tokenizer.size)
        model.note_vocabulary(tokenizer.size)
    own = {id(tensor) for layer in layers for tensor in layer.parameters(recurse=False)}
    names = [name for name, tensor in model.named_parameters() if id(tensor) in own]
    if tokenizer.size > rows:
        vars(model)["grown_weights"] = dict.fromkeys(names, rows)
    vars(model)["rows_to_train"] = _RowsToTrain(names, rows, tokenizer)


def _grow(layers: Sequence[Any], rows: int, wanted: int) -> None:
    """`init_from` gives the new rows their values. In place, so that tied weights stay tied."""
    for tensor in {tensor for layer in layers for tensor in layer.parameters(recurse=False)}:
        if len(tensor) == rows:
            new = tensor.detach().mean(0).expand(wanted - rows, *tensor.shape[1:])
            grown = nn.Parameter(torch.cat([tensor.detach(), new]), tensor.requires_grad)
            torch.utils.swap_tensors(tensor, grown)
    for layer in layers:
        for size in ("num_embeddings", "out_features"):
            if getattr(layer, size, None) == rows:
                setattr(layer, size, wanted)


class _RowsToTrain:
    """Those of new tokens, and of a chat template's markers that the model never learnt."""

    def __init__(self, names: list[str], rows: int, tokenizer: Tokenizer) -> None:
        self._names = names
        self._rows = rows
        self._new = list(range(rows, tokenizer.size))
        self._markers: list[int] = []
        self._others: list[int] = []
        if isinstance(tokenizer, Pretrained) and tokenizer.has_chat_template:
            self._markers = sorted(token for token in tokenizer.turn_markers() if token < rows)
            added = [token for token in tokenizer.added_ids if token < rows]
            self._others = [*added, *range(tokenizer.size, rows)][-_MOST_SPARE_ROWS:]

    def __call__(self, read: Read) -> dict[str, list[int]]:
        untrained: set[int] = set()
        for name in self._names if self._markers else ():
            ids = sorted({*self._markers, *self._others})
            untrained.update(self._untrained(ids, read(name, ids).float()))
        rows = sorted(untrained) + self._new
        return dict.fromkeys(self._names, rows) if rows else {}

    def _untrained(self, ids: list[int], rows: Tensor) -> list[int]:
        if rows.ndim < 2:
            return []
        lengths = rows.norm(dim=1)
        nearest = torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1)
        is_untrained = (nearest <= _NEAR * lengths) | (lengths < 1e-6)
        return [token for n, token in enumerate(ids) if is_untrained[n] and token in self._markers]
