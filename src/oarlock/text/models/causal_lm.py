"""Models of the `transformers` library, as they are."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor, nn

import oarlock
from oarlock.text.datasets.base import IGNORED
from oarlock.text.models.auxiliary_loss import AuxiliaryLoss
from oarlock.text.models.configs import import_transformers

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_MASKS_BY_POSITION = re.compile(r"""position_ids["']?[=:] ?\w*position_ids""")


def from_pretrained(source: str, auto: str = "AutoModel", **config: Any) -> nn.Module:
    """A pretrained `transformers` model of any kind.

    Any model of the library, with its weights, its own `forward`, and an export that it loads.

    `auto` names the class that loads it. Other arguments change its config, as `num_labels` does.
    """
    if not hasattr(import_transformers(), auto):
        raise oarlock.InputError(f"transformers has no class {auto}.")
    how = {
        "dtype": torch.float32,
        "use_safetensors": True,
        "revision": oarlock.hub_revision(source),
    }
    return getattr(import_transformers(), auto).from_pretrained(source, **how | config)


class _Cache:
    """Holds the cache that the model makes for itself."""

    theirs: Any = None


class CausalLM(nn.Module):
    """Gives the logits of a causal model, for batches that are named as the native decoder's."""

    library_model = "inner"

    def __init__(self, config: Any, generation: Any) -> None:
        super().__init__()
        if getattr(config, "quantization_config", None):
            raise oarlock.InputError("its weights are quantized, and so cannot be trained.")
        # An encoder would load, and see the tokens that it should predict.
        is_masked = type(config) in import_transformers().MODEL_FOR_MASKED_LM_MAPPING
        is_encoder = is_masked and not getattr(
            config, "is_decoder", getattr(config, "causal", False)
        )
        is_causal = type(config) in import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING
        if config.is_encoder_decoder or is_encoder or not is_causal:
            raise oarlock.InputError(f"a {config.model_type} is not a causal language model.")
        self.inner: Any = import_transformers().AutoModelForCausalLM.from_config(
            config, dtype=torch.float32
        )
        self.inner.generation_config = generation
        length = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        self.length = length if length > 0 else 2**31
        takes = inspect.signature(self.inner.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in takes), None)
        self._separates_documents = _separates_documents(self.inner)

    def new_cache(self) -> _Cache | None:
        return _Cache() if self._cache_name else None

    def forward(
        self,
        tokens: Tensor,
        documents: Tensor | None = None,
        positions: Tensor | None = None,
        cache: _Cache | None = None,
    ) -> Tensor:
        if cache is not None and self._cache_name:
            output = self._run(tokens, use_cache=True, **{self._cache_name: cache.theirs})
            cache.theirs = getattr(output, self._cache_name)
            return output.logits
        return self._run(tokens, documents, positions, use_cache=False).logits

    def _run(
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
        if documents is not None and (positions is None or not self._separates_documents):
            raise oarlock.InputError(
                f"A {type(self.inner).__name__} cannot keep packed documents apart here. "
                "Give it one document in each sample, or let attention cross them."
            )
        given = {} if positions is None else {"position_ids": positions}
        return self.inner(input_ids=tokens, **given, **options)

    def vocabulary_layers(self) -> list[nn.Module]:
        layers = self.inner.get_input_embeddings(), self.inner.get_output_embeddings()
        return [layer for layer in layers if layer is not None]

    def note_vocabulary(self, size: int) -> None:
        before = self.inner.config.get_text_config().vocab_size
        self.inner.config.get_text_config().vocab_size = size
        for module in self.inner.modules():
            if vars(module).get("vocab_size") == before:
                module.vocab_size = size


class CausalLMWithAuxiliary(CausalLM):
    """Gives each sample's sums instead of logits, once a task has said that it takes those."""

    def __init__(self, config: Any, generation: Any) -> None:
        super().__init__(config, generation)
        self.auxiliary = AuxiliaryLoss(self.inner.config)
        self.gives_sums = False
        self._is_confirmed = False

    def forward(  # type: ignore[override]
        self,
        tokens: Tensor,
        documents: Tensor | None = None,
        positions: Tensor | None = None,
        cache: _Cache | None = None,
        labels: Tensor | None = None,
    ) -> Tensor | dict[str, Tensor]:
        if labels is None or not self.gives_sums:
            return super().forward(tokens, documents, positions, cache)
        confirms = not self._is_confirmed and tokens.shape[1] > 1 and not tokens.is_meta
        own = {"labels": tokens} if confirms else {}
        output = self._run(tokens, documents, positions, use_cache=False, **own)
        if confirms:
            self.auxiliary.confirm(output, tokens)
            self._is_confirmed = True
        # Padding follows the last label.
        is_real = (labels != IGNORED).flip(1).cumsum(1).flip(1) > 0
        return self.auxiliary.sums(output, labels, is_real)


def _separates_documents(model: Any) -> bool:
    """The library sees a new document where positions start again, if the mask is given them."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    source = inspect.getsource(type(model.get_decoder()).forward)
    masking = re.search(
        r"(mask_kwargs = \{|create_\w*causal_mask\(|mask_function\().*?\n\s*[)}]\n", source, re.S
    )
    has_only_attention = kinds <= {"full_attention", "sliding_attention"}
    if config.model_type == "blt":  # Its patches of bytes run across documents.
        return False
    is_recurrent = getattr(model, "_is_stateful", False) or not has_only_attention
    return bool(masking and _MASKS_BY_POSITION.search(masking[0])) and not is_recurrent
