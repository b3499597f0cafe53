"""A decoder in the manner of Llama."""

from torch import Tensor, nn

import oarlock.nn
from oarlock.text.blocks import Attention, Block, RMSNorm, Rotary, SwiGLU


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
            self.blocks.append(Block(width, attention, SwiGLU(width, hidden), dropout, eps))
        self.norm = RMSNorm(width, eps)
        self.head = oarlock.nn.LinearCrossEntropy(width, vocabulary)
        if tied:
            self.head.weight = self.embed.weight
        self.plan = {"blocks": ["blocks.*"]}
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                # What writes to the residual stream starts smaller, the more there are that do.
                writes = name.endswith(("out.weight", "down.weight"))
                shrink = (2 * len(self.blocks)) ** 0.5 if writes else 1
                nn.init.normal_(parameter, std=self.init_std / shrink)

    def forward(self, tokens: Tensor, labels: Tensor | None = None) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x), labels)
