"""What the Belief State Transformer and its baselines share.

All three models derive from `Network`, so one task can train them and generate from them. Their
encoders are `Stack`s, which are made of the same blocks as the `lm` recipe's decoder.
"""

import abc
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
from oarlock.recipes.bst.lookups import LoopedBlock, NeighbourMixer
from oarlock.recipes.bst.windows import TokenWindows, documents_and_positions
from oarlock.text import IGNORED
from oarlock.text.blocks import Attention, Block, Cache, RMSNorm, Rotary, SwiGLU

Scores = dict[str, tuple[Tensor | int, Tensor | int]]
"""The loss and the metrics of a batch by name, each as a total and the count to divide it by."""

_MAX_LOGITS_PER_CHUNK = 2**22


@dataclass(frozen=True)
class ModelShape:
    """The settings that all three models have. `network` says what each one means."""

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
    neighbours: int
    loops: int
    qk_norm: bool
    dropout: float
    rotary_base: float
    init_std: float
    embedding_std: float


@dataclass
class DecodingState:
    """What a model remembers between calls, while it reads from one side of a gap to the other.

    Attributes:
        far_side: The fixed text on the other side of the gap, as `[samples, length]` in the text's
            own order, or None if it is empty. Going forward, it is the suffix with its closing
            end-of-text. In reverse, it is the prefix.
        reverse: Whether the model is given the suffix, last token first, and predicts backward.
        cache: The attention keys and values of the tokens that have been read.
        encoded_far_side: What the model made of `far_side` at the first call, and None before that.
            The Belief State Transformer stores an encoding here, and `FillInTheMiddle` the tokens
            that it inserted.
    """

    far_side: Tensor | None = None
    reverse: bool = False
    cache: Cache = field(default_factory=Cache)
    encoded_far_side: Tensor | None = None

    def copy(self) -> "DecodingState":
        """Returns a state that can read further tokens without changing this one."""
        return replace(self, cache=self.cache.copy())


class Stack(nn.Module):
    """Causal transformer blocks and a final norm. On a flipped sequence, it encodes suffixes.

    If `loops` is above 1, the last of the `depth` blocks is a `LoopedBlock`.
    """

    def __init__(self, shape: ModelShape, depth: int, length: int, loops: int = 1) -> None:
        super().__init__()
        width = shape.width
        heads = shape.heads
        rotary = Rotary(width // heads, length, shape.rotary_base)
        self.norm = RMSNorm(width)
        self._packed = shape.packed
        self.mixer = NeighbourMixer(width, shape.neighbours) if shape.neighbours else None
        self.blocks = nn.ModuleList()
        for _ in range(depth - 1 if loops > 1 else depth):
            attention = Attention(width, heads, heads, rotary, shape.qk_norm, self.norm.eps)
            feed_forward = SwiGLU(width, shape.hidden)
            self.blocks.append(Block(width, attention, feed_forward, shape.dropout, self.norm.eps))
        self.looped = None
        if loops > 1:
            self.looped = LoopedBlock(
                width, heads, shape.hidden, rotary, shape.qk_norm, shape.dropout, loops
            )

    def forward(
        self, x: Tensor, is_start: Tensor | None = None, cache: Cache | None = None, skip: int = 0
    ) -> Tensor:
        """Returns the encoding of each position of `x`, which is `[samples, length, width]`.

        Args:
            x: The embedded tokens.
            is_start: True at the first token of each document. Attention does not reach back past
                such a token, and positions count from it.
            cache: The keys and values of earlier tokens, when generating.
            skip: The number of positions at the start whose encodings are left out of the result.
        """
        documents = None
        positions = None
        if is_start is not None and self._packed:
            documents, positions = documents_and_positions(is_start)
        if self.mixer is not None:
            x = self.mixer(x, positions, cache)
        for block in self.blocks:
            x = block(x, documents, positions, cache)
        if self.looped is not None:
            return self.norm(self.looped(x, documents, positions, cache, skip))
        return self.norm(x[:, skip:])


class Network(nn.Module, abc.ABC):
    """The base of the recipe's three models. It holds the token embedding.

    Attributes:
        reads_goals: Whether the model can take a suffix into account when it generates.
        reads_backward: Whether the model can generate from the suffix towards the prefix.
    """

    reads_goals = False
    reads_backward = False

    def __init__(self, shape: ModelShape, extra_tokens: int = 0) -> None:
        super().__init__()
        self.shape = shape
        self.embed = nn.Embedding(shape.vocabulary + extra_tokens, shape.width)

    def reset_parameters(self) -> None:
        """Draws the embedding and every other matrix from a normal distribution."""
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                is_embedding = name == "embed.weight"
                std = self.shape.embedding_std if is_embedding else self.shape.init_std
                nn.init.normal_(parameter, std=std)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        context: oarlock.Context | None = None,
        decoding: DecodingState | None = None,
    ) -> Scores | Tensor:
        """Returns the `Scores` of a batch, or without `labels` the logits after each token.

        The loss is computed here and not in the task, because the logits of all pairs would not fit
        in memory.

        Args:
            tokens: `[samples, length]`.
            labels: The token after each of `tokens`, or `IGNORED`.
            context: The source of random numbers, which Oarlock passes in during a run.
            decoding: When generating, what the model has read before `tokens`. It is updated.
        """
        if labels is None:
            return self._compute_logits(tokens, decoding or DecodingState())
        shape = self.shape
        windows = TokenWindows.from_batch(tokens, labels, shape.end_of_text, shape.context_length)
        return self._compute_scores(windows, context)

    @abc.abstractmethod
    def _compute_scores(self, windows: TokenWindows, context: oarlock.Context | None) -> Scores:
        """Returns the `loss`, and in evaluation mode also the metrics of `token_scores`."""

    @abc.abstractmethod
    def _compute_logits(self, tokens: Tensor, decoding: DecodingState) -> Tensor:
        """Reads `tokens`, and returns the logits of the token that would be read after each."""

    def write_files(self, folder: Path) -> None:
        """Adds `shape.json` to an export, since the weights alone do not describe the model.

        Oarlock calls this method, and then the task's `write_files`, which adds the tokenizer.
        """
        (folder / "shape.json").write_text(json.dumps(asdict(self.shape), indent=2))


def token_scores(name: str, vocabulary: nn.Linear, hidden: Tensor, labels: Tensor) -> Scores:
    """Returns the validation metrics of predicting `labels` from the states `hidden`.

    They are `<name>_loss`, `<name>_accuracy`, and `<name>_all_right`, which counts the samples
    in which every label that is not `IGNORED` has the highest logit. The output layer `vocabulary`
    is applied to a chunk of rows at a time, to bound the memory of the logits.
    """
    is_scored = labels != IGNORED
    rows_per_chunk = max(128, _MAX_LOGITS_PER_CHUNK // vocabulary.out_features)
    hidden_chunks = hidden[is_scored].split(rows_per_chunk)
    label_chunks = labels[is_scored].split(rows_per_chunk)
    losses = []
    hits = []
    for rows, targets in zip(hidden_chunks, label_chunks, strict=True):
        logits = vocabulary(rows)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        losses.append(F.cross_entropy(logits, targets, reduction="sum"))
        hits.append(logits.argmax(-1) == targets)
    is_hit = is_scored.masked_scatter(is_scored, torch.cat(hits))
    return {
        f"{name}_loss": (torch.stack(losses).sum(), is_scored.sum()),
        f"{name}_accuracy": (is_hit.sum(), is_scored.sum()),
        f"{name}_all_right": ((is_hit == is_scored).all(1).sum(), len(labels)),
    }
