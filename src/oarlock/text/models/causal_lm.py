"""Trains the models of the `transformers` library as they are.

`from_pretrained` returns any such model unwrapped. `CausalLM` wraps a causal language model so that
it takes the same batches as the native decoder, and so works with the text datasets and tasks.
"""

import copy
import importlib
import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

import oarlock
from oarlock.patching import patch
from oarlock.text.datasets.base import IGNORED
from oarlock.text.models.auxiliary_loss import AuxiliaryLoss
from oarlock.text.models.configs import TransformersConfig, import_transformers

TransformersModel = Any
"""A `transformers.PreTrainedModel`. The library is optional, and is imported only when needed."""

# The names under which different families take and return their cache.
_CACHE_PARAMETERS = ("cache", "past_key_values", "cache_params")
_UNLIMITED_LENGTH = 2**31


def from_pretrained(source: str, auto: str = "AutoModel", **config: Any) -> nn.Module:
    """A pretrained `transformers` model of any kind.

    The model comes with its weights and keeps its own `forward`. Its export loads in the library.

    Args:
        source: The model's name on the hub, or its folder.
        auto: The name of the class that loads it, such as `AutoModelForSequenceClassification`.
        config: Changes to its config, such as `num_labels`.
    """
    transformers = import_transformers()
    if not hasattr(transformers, auto):
        raise oarlock.InputError(f"transformers has no class {auto}.")
    defaults = {
        "dtype": torch.float32,
        "use_safetensors": True,
        "revision": oarlock.hub_revision(source),
    }
    return getattr(transformers, auto).from_pretrained(source, **(defaults | config))


class _CacheHolder:
    """Carries the cache that a `transformers` model makes for itself from one call to the next."""

    cache: Any = None

    def keep(self, samples: Tensor) -> bool:
        """Keeps only these rows of the batch. It returns False if the model's cache cannot."""
        if not hasattr(self.cache, "reorder_cache"):
            return False
        self.cache.reorder_cache(samples)
        return True


class CausalLM(nn.Module):
    """Wraps a causal `transformers` model, so that it takes the native decoder's arguments.

    The model is built from its config, with random weights. `init_from` loads the pretrained ones.

    Attributes:
        inner: The `transformers` model.
        length: The most tokens that it can take.
    """

    # This tells `init_from` and exports which attribute holds the `transformers` model.
    library_model = "inner"

    def __init__(self, config: TransformersConfig, generation: TransformersConfig) -> None:
        super().__init__()
        _check_trainable_causal_model(config)
        auto_class = import_transformers().AutoModelForCausalLM
        self.inner: TransformersModel = auto_class.from_config(config, dtype=torch.float32)
        self.inner.generation_config = generation
        length = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        self.length = length if length > 0 else _UNLIMITED_LENGTH
        parameters = inspect.signature(self.inner.forward).parameters
        self._cache_name = next((name for name in _CACHE_PARAMETERS if name in parameters), None)
        self._separates_documents = separates_documents(self.inner)

    def new_cache(self) -> _CacheHolder | None:
        """Returns an empty cache for generation, or None if the model takes none."""
        return _CacheHolder() if self._cache_name else None

    def forward(
        self,
        tokens: Tensor,
        documents: Tensor | None = None,
        positions: Tensor | None = None,
        cache: _CacheHolder | None = None,
    ) -> Tensor:
        """Returns the logits. The arguments are as for `Decoder`."""
        if cache is not None and self._cache_name:
            output = self._call_inner(tokens, use_cache=True, **{self._cache_name: cache.cache})
            cache.cache = getattr(output, self._cache_name)
            return output.logits
        return self._call_inner(tokens, documents, positions, use_cache=False).logits

    def _call_inner(
        self,
        tokens: Tensor,
        documents: Tensor | None = None,
        positions: Tensor | None = None,
        **options: Any,
    ) -> Any:
        if tokens.shape[1] > self.length:
            raise oarlock.InputError(
                f"The model takes {self.length} tokens at most, but got {tokens.shape[1]}."
            )
        # The library takes no `documents`. It finds them from where the positions start again.
        if documents is not None and (positions is None or not self._separates_documents):
            raise oarlock.InputError(
                f"A {type(self.inner).__name__} cannot keep packed documents apart here. "
                "Give it one document in each sample, or let attention cross them."
            )
        position_ids = {} if positions is None else {"position_ids": positions}
        return self.inner(input_ids=tokens, **position_ids, **options)

    def vocabulary_layers(self) -> list[Any]:
        """Returns the layers that have a row for each token, with the embedding first."""
        layers = [self.inner.get_input_embeddings(), self.inner.get_output_embeddings()]
        return [layer for layer in layers if layer is not None]

    def set_vocabulary_size(self, size: int) -> None:
        """Records the vocabulary's size, after the `vocabulary_layers` have been grown to it."""
        config = self.inner.config.get_text_config()
        old_size = config.vocab_size
        config.vocab_size = size
        for module in self.inner.modules():
            if vars(module).get("vocab_size") == old_size:
                module.vocab_size = size


class CausalLMWithAuxiliary(CausalLM):
    """A `CausalLM` whose config asks for an auxiliary loss, such as a mixture's load balancing.

    Attributes:
        auxiliary: Computes that loss.
        returns_sums: Whether a pass with `labels` returns `AuxiliaryLoss.sample_sums` in place of
            the logits. `NextToken` sets it to True, and computes the loss from the sums.
    """

    def __init__(self, config: TransformersConfig, generation: TransformersConfig) -> None:
        super().__init__(config, generation)
        self.auxiliary = AuxiliaryLoss(self.inner.config)
        self.returns_sums = False
        self._is_checked = False

    def forward(  # type: ignore[override]
        self,
        tokens: Tensor,
        documents: Tensor | None = None,
        positions: Tensor | None = None,
        cache: _CacheHolder | None = None,
        labels: Tensor | None = None,
    ) -> Tensor | dict[str, Tensor]:
        """Returns the logits, or each sample's sums if there are `labels` and `returns_sums`."""
        if labels is None or not self.returns_sums:
            return super().forward(tokens, documents, positions, cache)
        # In the first pass the library computes its auxiliary loss too, as a check on Oarlock's.
        should_check = not self._is_checked and tokens.shape[1] > 1 and not tokens.is_meta
        options = {"labels": tokens} if should_check else {}
        output = self._call_inner(tokens, documents, positions, use_cache=False, **options)
        if should_check:
            self.auxiliary.check_against_library(output, tokens)
            self._is_checked = True
        # Everything after a sample's last label is padding.
        is_real = (labels != IGNORED).flip(1).cumsum(1).flip(1) > 0
        return self.auxiliary.sample_sums(output, labels, is_real)


def _check_trainable_causal_model(config: TransformersConfig) -> None:
    transformers = import_transformers()
    if getattr(config, "quantization_config", None):
        raise oarlock.InputError("its weights are quantized, and so cannot be trained.")
    # An encoder such as BERT would load as a causal model, but see the tokens that it predicts.
    is_decoder = getattr(config, "is_decoder", getattr(config, "causal", False))
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder or is_encoder or not is_causal:
        raise oarlock.InputError(f"a {config.model_type} is not a causal language model.")


def separates_documents(model: TransformersModel) -> bool:
    """Returns whether a model keeps packed documents apart, if their positions each start at 0.

    The library's attention mask begins a new document wherever the positions start again, but only
    if the model passes its positions to the mask. Even then, a model with other layers that mix
    tokens, such as recurrent layers, would let one document affect the next.
    """
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    has_other_layers = (
        getattr(model, "_is_stateful", False)
        or not layer_types <= {"full_attention", "sliding_attention"}
        or hasattr(config, "cross_attention_layers")
        or config.model_type == "blt"  # Its patches of bytes run across documents.
    )
    # An encoder that is run as a decoder handles positions inside its embedding layer, and models
    # such as RoBERTa do not count them from 0.
    is_from_encoder = (
        type(model.config) in import_transformers().MODEL_FOR_MASKED_LM_MAPPING
        or config.model_type == "bert-generation"
    )
    if has_other_layers or is_from_encoder:
        return False
    return _passes_positions_to_mask(model.get_decoder())


class _MaskGotPositions(Exception):
    """Ends the pass of `_passes_positions_to_mask` as soon as the answer is known."""


def _passes_positions_to_mask(decoder: TransformersModel) -> bool:
    """Returns whether the library's mask looks for packed documents during a decoder's pass.

    No attribute declares this, so a trial forward pass watches for a call of the library's
    `find_packed_sequence_indices`. The pass runs through a copy of the decoder on the meta device,
    which needs no memory and leaves the decoder untouched. Models make their mask before their
    first layer, so the pass usually ends almost at once.
    """

    def interrupt(*args: object, **kwargs: object) -> NoReturn:
        raise _MaskGotPositions

    masking = importlib.import_module("transformers.masking_utils")
    try:
        config = copy.deepcopy(decoder.config)
        config._attn_implementation = "eager"  # The answer must not depend on the kernel.
        # A few constructors draw random numbers on the CPU, whatever the default device is.
        with torch.random.fork_rng(devices=[]), torch.device("meta"), torch.no_grad():
            meta_decoder = type(decoder)(config).eval()
            zeros = torch.zeros(1, 2, dtype=torch.long, device="meta")
            with patch(masking, find_packed_sequence_indices=interrupt):
                meta_decoder(input_ids=zeros, position_ids=zeros, use_cache=False)
    except _MaskGotPositions:
        return True
    except Exception:  # Some older models read values, which the meta device does not have.
        return False
    return False
