"""Models of the `transformers` library, as they are."""

import functools
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

import oarlock
from oarlock.extras import import_extra
from oarlock.text.models.configs import GENERATION

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_MASKS_BY_POSITION = re.compile(r"""position_ids["']?[=:] ?\w*position_ids""")


def _library() -> Any:
    return import_extra("transformers", "text", "A transformers model")


def _write_files(model: Any, folder: Path, dtype: torch.dtype) -> None:
    config = model.config.__class__.from_dict(model.config.to_dict())
    config.dtype, config.architectures = dtype, [model.__class__.__name__.removeprefix("FSDP")]
    if hasattr(config, "use_cache"):
        config.use_cache = True
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION)


def from_pretrained(source: str, auto: str = "AutoModel", **config: Any) -> nn.Module:
    """A pretrained `transformers` model of any kind.

    Any model of the library, with its weights, its own `forward`, and an export that it loads.

    `auto` names the class that loads it. Other arguments change its config, as `num_labels` does.
    """
    if not hasattr(_library(), auto):
        raise oarlock.InputError(f"transformers has no class {auto}.")
    how = {"dtype": torch.float32, "use_safetensors": True}
    model = getattr(_library(), auto).from_pretrained(source, **how, **config)
    if hasattr(model.config, "use_cache"):  # A recomputed block would add to the cache twice.
        model.config.use_cache = False
    model.weight_map = [{"file": "{name...}", "model": "{name...}"}]
    model.write_files = functools.partial(_write_files, model)
    return model


class _Cache:
    """Holds the cache that the model makes for itself."""

    theirs: Any = None


class CausalLM(nn.Module):
    """Gives the logits of a causal model, for batches that are named as the native decoder's."""

    weight_map = ({"file": "{name...}", "model": "inner.{name...}"},)

    def __init__(self, config: Mapping[str, Any], generation: Mapping[str, Any]) -> None:
        super().__init__()
        library = _library()
        if config.get("quantization_config"):
            raise oarlock.InputError("its weights are quantized, and so cannot be trained.")
        if config["model_type"] not in library.CONFIG_MAPPING:
            raise oarlock.InputError(
                f"transformers {library.__version__} has no model_type {config['model_type']!r}."
            )
        made = library.CONFIG_MAPPING[config["model_type"]].from_dict(dict(config))
        # An encoder would load, and see the tokens that it should predict.
        is_masked = type(made) in library.MODEL_FOR_MASKED_LM_MAPPING
        has_encoder = made.is_encoder_decoder or (is_masked and not config.get("is_decoder"))
        if has_encoder or type(made) not in library.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise oarlock.InputError(f"a {made.model_type} is not a causal language model.")
        self.inner: Any = library.AutoModelForCausalLM.from_config(made, dtype=torch.float32)
        if generation:
            self.inner.generation_config = library.GenerationConfig.from_dict(dict(generation))
        self.length = getattr(made.get_text_config(), "max_position_embeddings", None) or 2**31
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
        if tokens.shape[1] > self.length:
            raise oarlock.InputError(
                f"The model takes {self.length} tokens at most, but got {tokens.shape[1]}."
            )
        if cache is not None and self._cache_name:
            output = self.inner(tokens, use_cache=True, **{self._cache_name: cache.theirs})
            cache.theirs = getattr(output, self._cache_name)
            return output.logits
        if documents is not None and (positions is None or not self._separates_documents):
            raise oarlock.InputError(
                f"A {type(self.inner).__name__} cannot keep packed documents apart here. "
                "Give it one document in each sample, or let attention cross them."
            )
        given = {} if positions is None else {"position_ids": positions}
        return self.inner(tokens, use_cache=False, **given).logits

    def read_files(self, folder: Path, source: str) -> dict[str, Tensor]:
        """The library knows each older spelling of a name. It maps the files where it can."""
        loaded, report = _library().AutoModelForCausalLM.from_pretrained(
            folder,
            config=self.inner.config.__class__.from_dict(self.inner.config.to_dict()),
            dtype=_stored_dtype(folder),
            use_safetensors=True,
            output_loading_info=True,
        )
        state = loaded.state_dict()
        return {f"inner.{n}": state[n] for n in state if n not in report["missing_keys"]}

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        _write_files(self.inner, folder, dtype)


def _separates_documents(model: Any) -> bool:
    """The library sees a new document where positions start again, if the mask is given them."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    source = inspect.getsource(type(model.get_decoder()).forward)
    masking = re.search(
        r"(mask_kwargs = \{|create_\w*causal_mask\(|mask_function\().*?\n\s*[)}]\n", source, re.S
    )
    has_only_attention = kinds <= {"full_attention", "sliding_attention"}
    is_recurrent = getattr(model, "_is_stateful", False) or not has_only_attention
    return bool(masking and _MASKS_BY_POSITION.search(masking[0])) and not is_recurrent


def _stored_dtype(folder: Path) -> torch.dtype:
    """One that rounds no weight. The config's may not be that of the files."""
    kinds = set()
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as content:
            kinds |= {content.get_slice(name).get_dtype() for name in content.keys()}  # noqa: SIM118
    floats = kinds & {"BF16", "F16", "F32", "F64"}
    halves = {"BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
    return halves.get(floats.pop(), torch.float32) if len(floats) == 1 else torch.float32
