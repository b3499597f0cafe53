"""What the Belief State Transformer and its baselines share: a shape, an encoder and scores."""

import abc
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
from oarlock.recipes.bst.windows import TokenWindows, documents_and_positions
from oarlock.text import IGNORED
from oarlock.text.blocks import Attention, Block, Cache, RMSNorm, Rotary, SwiGLU

Scores = dict[str, tuple[Tensor, Tensor | int]]
"""Totals with their counts."""

_LOGITS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    end_of_text: int
    length: int
    context_length: int
    min_gap: int
    packed: bool
    width: int
    depth: int
    heads: int
    hidden: int
    qk_norm: bool
    dropout: float
    rotary_base: float
    init_std: float
    embedding_std: float


@dataclass
class DecodingState:
    """Where a model is in a text that it reads piece by piece, towards a fixed `other` side.

    Forward, that is the suffix with its end-of-text. In reverse it is the prefix, and the model's
    tokens come last first. It is `[samples, length]` in the text's own order, or None if empty.
    """

    other: Tensor | None = None
    reverse: bool = False
    cache: Cache = field(default_factory=Cache)
    encoded: Tensor | None = None
    """What the model made of `other`, at the first piece."""

    def copy(self) -> "DecodingState":
        return replace(self, cache=self.cache.copy())


class Stack(nn.Module):
    """Causal blocks and a norm. On a flipped sequence they are anti-causal."""

    def __init__(self, shape: Shape, depth: int, length: int) -> None:
        super().__init__()
        width = shape.width
        heads = shape.heads
        rotary = Rotary(width // heads, length, shape.rotary_base)
        self.norm = RMSNorm(width)
        self._packed = shape.packed
        self.blocks = nn.ModuleList()
        for _ in range(depth):
            attention = Attention(width, heads, heads, rotary, shape.qk_norm, self.norm.eps)
            feed_forward = SwiGLU(width, shape.hidden)
            self.blocks.append(Block(width, attention, feed_forward, shape.dropout, self.norm.eps))

    def forward(self, x: Tensor, opens: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Attention and positions begin afresh at each place that `opens` a document."""
        documents = positions = None
        if opens is not None and self._packed:
            documents, positions = documents_and_positions(opens)
        for block in self.blocks:
            x = block(x, documents, positions, cache)
        return self.norm(x)


class Network(nn.Module, abc.ABC):
    """Given `labels`, it returns `Scores`. Without, it returns logits for a `Reading`."""

    reads_goals = reads_backward = False

    def __init__(self, shape: Shape, extra_tokens: int = 0) -> None:
        super().__init__()
        self.shape = shape
        self.embed = nn.Embedding(shape.vocabulary + extra_tokens, shape.width)

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                is_table = name == "embed.weight"
                std = self.shape.embedding_std if is_table else self.shape.init_std
                nn.init.normal_(parameter, std=std)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        context: oarlock.Context | None = None,
        reading: DecodingState | None = None,
    ) -> Scores | Tensor:
        if labels is None:
            return self._logits(tokens, reading or DecodingState())
        shape = self.shape
        return self._scores(
            TokenWindows.from_batch(tokens, labels, shape.end_of_text, shape.context_length),
            context,
        )

    @abc.abstractmethod
    def _scores(self, windows: TokenWindows, context: oarlock.Context | None) -> Scores: ...

    @abc.abstractmethod
    def _logits(self, tokens: Tensor, reading: DecodingState) -> Tensor: ...

    def write_files(self, folder: Path) -> None:
        """What an export's weights do not say of themselves. The task then adds its tokenizer."""
        (folder / "shape.json").write_text(json.dumps(asdict(self.shape), indent=2))


def token_scores(name: str, vocabulary: nn.Linear, hidden: Tensor, labels: Tensor) -> Scores:
    """Loss and accuracy, and the samples in which every token is the likeliest. For validation."""
    scored = labels != IGNORED
    rows = max(128, _LOGITS_AT_ONCE // vocabulary.out_features)
    losses = []
    hits = []
    for part, targets in zip(hidden[scored].split(rows), labels[scored].split(rows), strict=True):
        logits = vocabulary(part)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        losses.append(F.cross_entropy(logits, targets, reduction="sum"))
        hits.append(logits.argmax(-1) == targets)
    is_hit = scored.masked_scatter(scored, torch.cat(hits))
    return {
        f"{name}_loss": (torch.stack(losses).sum(), scored.sum()),
        f"{name}_accuracy": (is_hit.sum(), scored.sum()),
        f"{name}_all_right": ((is_hit == scored).all(1).sum(), len(labels)),
    }
