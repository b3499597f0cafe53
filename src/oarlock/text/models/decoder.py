"""A decoder in the manner of Llama."""

import json
import logging
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

import oarlock.nn
from oarlock.text.blocks import Attention, Block, Cache, RMSNorm, Rotary, SwiGLU
from oarlock.text.models import families
from oarlock.text.models.configs import CONFIG_FILE, GENERATION_CONFIG_FILE, load_config, read_json
from oarlock.text.models.export import write_config

log = logging.getLogger(__name__)

# Shapes show a difference in these, and init_from can allow it.
_MAY_DIFFER = ("vocabulary", "length", "depth", "tied")


def _plan(group: int, is_dense: bool) -> dict[str, Any]:
    parts = {"blocks.*.attention.qkv": [group, 1, 1]}
    rows = ["blocks.*.attention.out"]
    if is_dense:
        parts["blocks.*.feed_forward.gate_up"] = [1, 1]
        rows.append("blocks.*.feed_forward.down")
    return {
        "blocks": ["blocks.*"],
        "columns": list(parts),
        "parts": parts,
        "rows": rows,
        "vocabulary": ["embed", "head"],
        "chain": ["embed", "blocks.*", "norm", "head"],
        "sequence_fields": ["tokens", "labels", "documents", "positions"],
    }


class Decoder(nn.Module):
    """A Llama-style language model.

    Gives logits, or with `labels` their summed cross-entropy, without holding all the logits.
    """

    def __init__(
        self,
        vocabulary: int,
        length: int = 256,
        width: int = 256,
        depth: int = 4,
        *,
        heads: int = 4,
        kv_heads: int | None = None,
        hidden: int | None = None,
        experts: int = 0,
        top_k: int = 2,
        shared_expert: bool = False,
        balance_rate: float = 1e-3,
        tied: bool = False,
        qk_norm: bool = False,
        dropout: float = 0.0,
        rotary_base: float = 10000.0,
        eps: float = 1e-5,
        init_std: float = 0.02,
        head_size: int | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        rotary_scaling: dict[str, float] | None = None,
        scoring: Literal["sigmoid", "softmax"] = "sigmoid",
        normalise: bool | None = None,
    ) -> None:
        super().__init__()
        kv_heads = kv_heads or heads
        hidden = hidden or 3 * width
        if min(vocabulary, length, width, depth, heads, kv_heads, hidden) < 1:
            raise ValueError("every size should be above 0")
        if (width % (2 * heads) if head_size is None else head_size % 2) or heads % kv_heads:
            raise ValueError(
                f"width ({width}) should be an even multiple of heads ({heads}), "
                f"or head_size even; and heads a multiple of kv_heads ({kv_heads})"
            )
        head_size = head_size or width // heads
        normalise = top_k > 1 if normalise is None else normalise
        self._arguments = {n: v for n, v in locals().items() if n not in ("self", "__class__")}
        self.length = length
        self.init_std = init_std
        rotary = Rotary(head_size, length, rotary_base, rotary_scaling)
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList()
        for _ in range(depth):
            attention = Attention(
                width, heads, kv_heads, rotary, qk_norm, eps, head_size, qkv_bias, out_bias
            )
            feed_forward: nn.Module
            if experts:
                mixture = experts, top_k, hidden * shared_expert, balance_rate, scoring, normalise
                feed_forward = oarlock.nn.MixtureOfExperts(width, hidden, *mixture)
            else:
                feed_forward = SwiGLU(width, hidden)
            self.blocks.append(Block(width, attention, feed_forward, dropout, eps))
        self.norm = RMSNorm(width, eps)
        self.head = oarlock.nn.LinearCrossEntropy(width, vocabulary)
        if tied:
            self.head.weight = self.embed.weight
        self.plan = _plan(heads // kv_heads, is_dense=not experts)
        self._family = families.family_of(self._arguments)
        self.weight_map = families.weight_map(heads // kv_heads) if self._family else []
        self.base_prefix = "model."
        self.configs: tuple[Any, Any] | None = None
        """The config and generation config of the model that this one was made from."""
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                # What writes to the residual stream starts smaller, the more there are that do.
                # A model from a config starts as the library starts it.
                writes = name.endswith(("out.weight", "down.weight", "experts.down"))
                shrink = (2 * len(self.blocks)) ** 0.5 if writes and not self.configs else 1
                nn.init.normal_(parameter, std=self.init_std / shrink)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)
        if self.embed.padding_idx is not None:
            nn.init.zeros_(self.embed.weight[self.embed.padding_idx])

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        documents: Tensor | None = None,
        positions: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Attention stays within a document, where `documents` numbers each token's.

        With a `cache`, the tokens follow those that it has, and join them.
        """
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, documents, positions, cache)
        return self.head(self.norm(x), labels)

    def vocabulary_layers(self) -> list[nn.Module]:
        return [self.embed, self.head]

    def note_vocabulary(self, size: int) -> None:
        self._arguments["vocabulary"] = size
        if self.configs:
            self.configs[0].vocab_size = size

    def read_files(self, folder: Path, source: str) -> None:
        """Refuses the weights of another architecture, though their shapes may fit."""
        if self.configs or "model_type" not in (config := read_json(folder / CONFIG_FILE)):
            return
        try:
            # The library leaves out its defaults. Oarlock's own exports have every entry.
            config = load_config(folder).to_dict() if "transformers_version" in config else config
            theirs = families.decoder_arguments(config)
            differences = [
                f"{name} is {value} there and {self._arguments[name]} here"
                for name, value in theirs.items()
                if name not in _MAY_DIFFER and value != self._arguments[name]
            ]
        except oarlock.InputError as error:
            differences = [str(error)]
        if differences:
            raise oarlock.InputError(
                f"{source} is not the model that these settings build: "
                f"{'; '.join(differences[:3])}.\n"
                "To take the model and the tokenizer from it, run:\n"
                f"  oarlock train lm-pretrained init_from={source} data.path=YOUR_TEXT\n"
                "or for chats, the same with finetune."
            )

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        if self._family is None:
            log.warning(
                "transformers has no model like this one, so the export has plain names and no "
                "config.json."
            )
            return
        if self.configs is None:
            write_config(folder, families.transformers_config(self._family, self._arguments), dtype)
            return
        config, generation = self.configs
        written = json.loads(config.to_json_string())
        write_config(folder, written | families.legacy_entries(written), dtype)
        generation.to_json_file(folder / GENERATION_CONFIG_FILE)
