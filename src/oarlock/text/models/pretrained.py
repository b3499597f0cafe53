"""Builds the language model that a `config.json` describes, and fits it to a tokenizer.

The model is built with random weights. The pretrained ones are loaded afterwards, through the
setting `init_from`, so that each rank reads only its own shard of them.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

import oarlock
from oarlock.text.models import families
from oarlock.text.models.auxiliary_loss import AuxiliaryLoss
from oarlock.text.models.causal_lm import CausalLM, CausalLMWithAuxiliary
from oarlock.text.models.configs import (
    CONFIG_FILE,
    TransformersConfig,
    load_config,
    load_generation_config,
    override_config,
    read_json,
)
from oarlock.text.models.decoder import Decoder
from oarlock.text.models.export import stop_tokens
from oarlock.text.tokenizers import Pretrained, Tokenizer

LanguageModel = Decoder | CausalLM

# The rotary table takes memory for each position, so a native decoder's `length` is capped at this,
# unless the training sequences are longer.
_DEFAULT_MAX_LENGTH = 2**15
# A change to one of these entries of a config leaves the logits in evaluation as they are.
_TRAINING_ONLY_KEYS = re.compile(
    r"dropout|pdrop|_implementation$|_token_id$|loss|router_logits|use_cache"
)
# These entries say how a model was saved, and not what it computes.
_STORAGE_KEYS = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")

# An embedding row counts as untrained if its distance to another row is at most this fraction of
# its norm.
_UNTRAINED_DISTANCE = 0.1
_MAX_COMPARED_ROWS = 512


def language_model(
    source: str,
    length: int | None = None,
    native: bool | None = None,
    config: dict[str, Any] | None = None,
) -> nn.Module:
    """A pretrained causal language model.

    This builds only the architecture. Set `init_from` to the same source to load the weights.

    Args:
        source: The model's name on the hub, or its folder.
        length: The length of the training sequences, which is checked against the model's limit.
        native: Whether to build a `Decoder`, or the `transformers` model. By default it is a
            `Decoder` for the families that it covers, such as Llama and Qwen.
        config: Entries that replace those of the model's `config.json`.
    """
    changes = config or {}
    folder = oarlock.model_folder(source)
    entries = read_json(folder / CONFIG_FILE)
    if not isinstance(entries.get("model_type"), str):
        raise oarlock.InputError(
            f"{source} has no {CONFIG_FILE} with a model_type. To start from a run, export it "
            "first."
        )
    model_config = override_config(load_config(folder), changes)
    generation = load_generation_config(folder, model_config)
    for key in changes.keys() & {"bos_token_id", "eos_token_id", "pad_token_id"}:
        setattr(generation, key, changes[key])

    if native is None:
        native = entries["model_type"] in families.FAMILIES
    model: LanguageModel
    if native:
        model = _build_native(source, model_config, generation, length)
    else:
        model = _build_wrapped(source, model_config, generation)
    if length is not None and length > model.length:
        raise oarlock.InputError(
            f"sequences have {length} tokens, but {source} attends to {model.length} at most. "
            "Shorten them with vars.length."
        )

    vars(model).update(
        # A checkpoint is refused if this has changed.
        fingerprint=_config_fingerprint(entries),
        # Generation stops at these tokens, as well as at the tokenizer's.
        stops=set(stop_tokens(generation.eos_token_id)),
        # An exported LoRA adapter has these entries in its `adapter_config.json`.
        adapter_config={"task_type": "CAUSAL_LM"},
        # An adapter cannot record a change to the config, so its export is refused if there is one.
        config_changes=[key for key in changes if not _TRAINING_ONLY_KEYS.search(key)],
    )
    return model


def _config_fingerprint(entries: Mapping[str, object]) -> str:
    meaningful = {key: value for key, value in entries.items() if key not in _STORAGE_KEYS}
    return hashlib.sha256(json.dumps(meaningful, sort_keys=True).encode()).hexdigest()


def _build_native(
    source: str, config: TransformersConfig, generation: TransformersConfig, length: int | None
) -> Decoder:
    try:
        arguments = families.decoder_arguments(config.to_dict())
    except oarlock.InputError as error:
        raise oarlock.InputError(
            f"the native decoder would not compute what {source} does: in {CONFIG_FILE}, {error}. "
            "To train the transformers model as it is, add model.native=false."
        ) from None
    arguments["length"] = min(arguments["length"], max(length or 0, _DEFAULT_MAX_LENGTH))
    model = Decoder(**arguments, init_std=config.initializer_range)
    model.configs = config, generation
    model.embed.padding_idx = _padding_index(config)
    # The initial weights depend on `configs` and `padding_idx`, so they are drawn again.
    model.reset_parameters()
    return model


def _padding_index(config: TransformersConfig) -> int | None:
    """Returns the `padding_idx` that `transformers` would give the model's `nn.Embedding`."""
    token = config.pad_token_id
    if isinstance(token, int) and token < config.vocab_size:
        return token % config.vocab_size
    return None


def _build_wrapped(
    source: str, config: TransformersConfig, generation: TransformersConfig
) -> CausalLM:
    try:
        wrapper = CausalLMWithAuxiliary if AuxiliaryLoss(config) else CausalLM
        return wrapper(config, generation)
    except oarlock.InputError:
        raise
    except Exception as error:  # Each of the library's models checks its config in its own way.
        raise oarlock.InputError(
            f"transformers cannot build {source} from its {CONFIG_FILE}. "
            f"{type(error).__name__}: {error}"
        ) from error


def is_pretrained(model: nn.Module) -> TypeGuard[LanguageModel]:
    """Returns whether a model has the attributes of one that `language_model` has built."""
    return hasattr(model, "fingerprint") and hasattr(model, "vocabulary_layers")


def fit_vocabulary(model: LanguageModel, tokenizer: Tokenizer) -> None:
    """Grows a model's embedding and head until they have a row for each of the tokenizer's tokens.

    It also sets two attributes that `init_from` reads. `grown_weights` has the original number of
    rows of each weight that has grown. `rows_to_train` says which rows a run with LoRA must train,
    although it freezes the rest of these weights.
    """
    layers = model.vocabulary_layers()
    rows = len(layers[0].weight)
    if tokenizer.size > rows:
        _grow_layers(layers, rows, tokenizer.size)
        model.set_vocabulary_size(tokenizer.size)
    ids = {id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)}
    names = [name for name, parameter in model.named_parameters() if id(parameter) in ids]
    if tokenizer.size > rows:
        vars(model)["grown_weights"] = dict.fromkeys(names, rows)
    vars(model)["rows_to_train"] = _RowsToTrain(names, rows, tokenizer)


def _grow_layers(layers: Sequence[nn.Module], old_rows: int, new_rows: int) -> None:
    """Grows the layers' parameters from `old_rows` to `new_rows` rows.

    Each new row is the mean of the old rows, until `init_from` overwrites it. Each parameter is
    changed in place, so that tied weights stay tied.
    """
    parameters = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
    for parameter in parameters:
        if len(parameter) == old_rows:
            added = parameter.detach().mean(0).expand(new_rows - old_rows, *parameter.shape[1:])
            grown = nn.Parameter(torch.cat([parameter.detach(), added]), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, grown)
    for layer in layers:
        for attribute in ("num_embeddings", "out_features"):
            if getattr(layer, attribute, None) == old_rows:
                setattr(layer, attribute, new_rows)


class _RowsToTrain:
    """Finds the rows of the embedding and the head that have no useful pretrained value.

    These are the rows of new tokens, and the rows of chat markers such as `<|im_end|>` that a base
    model never saw. The rows of tokens that never occurred in pretraining end up almost equal to
    each other, or zero. So each marker's row is compared with the rows of the other added tokens,
    and with the rows beyond the tokenizer's vocabulary.
    """

    def __init__(self, names: list[str], pretrained_rows: int, tokenizer: Tokenizer) -> None:
        self._names = names
        self._new_tokens = list(range(pretrained_rows, tokenizer.size))
        self._markers: list[int] = []
        self._compared: list[int] = []
        if isinstance(tokenizer, Pretrained) and tokenizer.has_chat_template:
            self._markers = sorted(t for t in tokenizer.turn_markers() if t < pretrained_rows)
            added = [token for token in tokenizer.added_ids if token < pretrained_rows]
            unused = range(tokenizer.size, pretrained_rows)
            self._compared = [*added, *unused][-_MAX_COMPARED_ROWS:]

    def __call__(self, read: Callable[[str, Sequence[int]], Tensor]) -> dict[str, list[int]]:
        """Returns the rows to train of each weight. `read(name, rows)` gives pretrained rows."""
        untrained: set[int] = set()
        if self._markers:
            tokens = sorted({*self._markers, *self._compared})
            for name in self._names:
                untrained.update(self._untrained_markers(tokens, read(name, tokens).float()))
        rows = sorted(untrained) + self._new_tokens
        return dict.fromkeys(self._names, rows) if rows else {}

    def _untrained_markers(self, tokens: list[int], rows: Tensor) -> list[int]:
        if rows.ndim < 2:  # The parameter is a bias, or is missing from the pretrained weights.
            return []
        norms = rows.norm(dim=1)
        nearest = torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1)
        is_untrained = (nearest <= _UNTRAINED_DISTANCE * norms) | (norms < 1e-6)
        return [
            token
            for index, token in enumerate(tokens)
            if is_untrained[index] and token in self._markers
        ]
