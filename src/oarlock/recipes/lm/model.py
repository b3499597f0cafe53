"""A decoder in the manner of Llama."""

from typing import Any

from torch import Tensor, nn

import oarlock.nn
from oarlock.text.blocks import Attention, Block, Cache, RMSNorm, Rotary, SwiGLU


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
    """Gives logits, or with `labels` their summed cross-entropy, without holding all the logits."""

    def __init__(
        self,
        vocabulary: int,
        length: int = 256,
        width: int = 256,
        depth: int = 4,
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
    ) -> None:
        super().__init__()
        kv_heads, hidden = kv_heads or heads, hidden or 3 * width
        if min(vocabulary, length, width, depth, heads, kv_heads, hidden) < 1:
            raise ValueError("every size should be above 0")
        if width % (2 * heads) or heads % kv_heads:
            raise ValueError(
                f"width ({width}) should be an even multiple of heads ({heads}), "
                f"and heads a multiple of kv_heads ({kv_heads})"
            )
        self.length, self.init_std = length, init_std
        rotary = Rotary(width // heads, length, rotary_base)
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList()
        for _ in range(depth):
            attention = Attention(width, heads, kv_heads, rotary, qk_norm, eps)
            feed_forward: nn.Module
            if experts:
                mixture = experts, top_k, hidden * shared_expert, balance_rate
                feed_forward = oarlock.nn.MixtureOfExperts(width, hidden, *mixture)
            else:
                feed_forward = SwiGLU(width, hidden)
            self.blocks.append(Block(width, attention, feed_forward, dropout, eps))
        self.norm = RMSNorm(width, eps)
        self.head = oarlock.nn.LinearCrossEntropy(width, vocabulary)
        if tied:
            self.head.weight = self.embed.weight
        self.plan = _plan(heads // kv_heads, is_dense=not experts)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                # What writes to the residual stream starts smaller, the more there are that do.
                writes = name.endswith(("out.weight", "down.weight", "experts.down"))
                shrink = (2 * len(self.blocks)) ** 0.5 if writes else 1
                nn.init.normal_(parameter, std=self.init_std / shrink)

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
