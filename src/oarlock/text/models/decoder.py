"""`Decoder`, Oarlock's own Llama-style language model, which is also called the native decoder.

Besides `forward`, it has the attributes and methods through which a model tells Oarlock how to
split it (`plan`), and how to load and export it in the format of `transformers` (`weight_map`,
`base_prefix`, `read_files` and `write_files`).
"""

import json
import logging
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

import oarlock.nn
from oarlock.text.blocks import Attention, Block, Cache, RMSNorm, Rotary, SwiGLU
from oarlock.text.models import families
from oarlock.text.models.configs import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    TransformersConfig,
    load_config,
    read_json,
)
from oarlock.text.models.export import write_config

log = logging.getLogger(__name__)

# `read_files` lets the model that is being loaded differ from this one in these arguments. A
# difference that matters shows in the weights' names or shapes, which `init_from` checks itself.
_MAY_DIFFER = ("vocabulary", "length", "depth", "tied")


class Decoder(nn.Module):
    """A Llama-style language model.

    Args:
        vocabulary: The number of tokens.
        length: The most tokens in a sequence.
        width: The size of the residual stream.
        depth: The number of blocks.
        heads: The number of query heads.
        kv_heads: The number of key and value heads. By default it is `heads`.
        hidden: The hidden size of a feed-forward layer or an expert. By default it is `3 * width`.
        experts: The number of experts in each block. With 0, the feed-forward layers are dense.
        top_k: The number of experts that each token goes to.
        shared_expert: Whether every token also goes through one shared expert.
        balance_rate: As for `oarlock.nn.MixtureOfExperts`.
        tied: Whether the head shares the embedding's weight.
        qk_norm: Whether queries and keys are normalised.
        dropout: The dropout on the output of each attention and feed-forward layer.
        rotary_base: The base of the rotary frequencies.
        eps: The epsilon of every norm.
        init_std: The standard deviation of the initial weights.
        head_size: The size of a head. By default it is `width // heads`.
        qkv_bias: Whether the projection to queries, keys and values has a bias.
        out_bias: Whether attention's output projection has a bias.
        rotary_scaling: The `scaling` of `oarlock.text.blocks.Rotary`.
        scoring: As for `oarlock.nn.MixtureOfExperts`.
        normalise: As for `oarlock.nn.MixtureOfExperts`.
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
        _check_heads(width, heads, kv_heads, head_size)
        head_size = head_size or width // heads
        if normalise is None:
            normalise = top_k > 1
        # Up to here the only local variables are the arguments, with their defaults filled in.
        self._arguments = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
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
                shared = hidden if shared_expert else 0
                feed_forward = oarlock.nn.MixtureOfExperts(
                    width, hidden, experts, top_k, shared, balance_rate, scoring, normalise
                )
            else:
                feed_forward = SwiGLU(width, hidden)
            self.blocks.append(Block(width, attention, feed_forward, dropout, eps))
        self.norm = RMSNorm(width, eps)
        self.head = oarlock.nn.LinearCrossEntropy(width, vocabulary)
        if tied:
            self.head.weight = self.embed.weight

        self.plan = _parallel_plan(heads // kv_heads, is_dense=not experts)
        self._family = families.family_of(self._arguments)
        self.weight_map = families.weight_map(heads // kv_heads) if self._family else []
        self.base_prefix = "model."
        self.configs: tuple[TransformersConfig, TransformersConfig] | None = None
        """The config and generation config that this model was built from, if it is pretrained."""
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws every matrix from a normal distribution, and sets every bias to zero.

        As in GPT-2, the weights of the layers that add to the residual stream are divided by
        `sqrt(2 * depth)`. A model that was built from a `transformers` config skips that scaling,
        as it would in the library.
        """
        residual_scale = 1 if self.configs else (2 * len(self.blocks)) ** 0.5
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                adds_to_residual = name.endswith(("out.weight", "down.weight", "experts.down"))
                std = self.init_std / residual_scale if adds_to_residual else self.init_std
                nn.init.normal_(parameter, std=std)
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
        """Returns the logits, or with `labels` their summed cross-entropy.

        Args:
            tokens: The ids, shaped `[batch, length]` like the next three arguments.
            labels: The id to predict at each token. The loss is computed without ever holding all
                the logits in memory.
            documents: The number of each token's document. Attention stays within a document.
            positions: Each token's position. By default they count from the start of the sequence.
            cache: The keys and values of earlier tokens. The call appends the new keys and values.
        """
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, documents, positions, cache)
        return self.head(self.norm(x), labels)

    def vocabulary_layers(self) -> list[Any]:
        """Returns the layers that have a row for each token, with the embedding first."""
        return [self.embed, self.head]

    def set_vocabulary_size(self, size: int) -> None:
        """Records the vocabulary's size, after the `vocabulary_layers` have been grown to it."""
        self._arguments["vocabulary"] = size
        if self.configs:
            config, _ = self.configs
            config.vocab_size = size

    def read_files(self, folder: Path, source: str) -> None:
        """Raises if the `config.json` beside some weights describes another architecture.

        `init_from` calls this, because the weights of another architecture may have the right
        shapes, and would then load without an error. If this model was itself built from a
        `transformers` config, nothing is checked.
        """
        if self.configs:
            return
        config = read_json(folder / CONFIG_FILE)
        if "model_type" not in config:
            return
        try:
            # The library leaves its defaults out of the file. Oarlock's exports have every entry.
            if "transformers_version" in config:
                config = load_config(folder).to_dict()
            differences = [
                f"{name} is {value} there and {self._arguments[name]} here"
                for name, value in families.decoder_arguments(config).items()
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
        """Writes the configs with which `transformers` loads an export of this model."""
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
        entries = json.loads(config.to_json_string())
        write_config(folder, entries | families.legacy_entries(entries), dtype)
        generation.to_json_file(folder / GENERATION_CONFIG_FILE)


def _check_heads(width: int, heads: int, kv_heads: int, head_size: int | None) -> None:
    """Raises unless a head's size is even, as RoPE needs, and `kv_heads` divides `heads`."""
    has_even_size = width % (2 * heads) == 0 if head_size is None else head_size % 2 == 0
    if not has_even_size or heads % kv_heads:
        raise ValueError(
            f"width ({width}) should be an even multiple of heads ({heads}), "
            f"or head_size even; and heads a multiple of kv_heads ({kv_heads})"
        )


def _parallel_plan(group: int, is_dense: bool) -> dict[str, object]:
    """Returns the decoder's `plan`. `group` is the number of query heads for each key head."""
    # The column-parallel layers are fused, and these are the relative sizes of their parts.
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
        "sequence_fields": ["tokens"],
    }
