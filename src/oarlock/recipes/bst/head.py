"""The head that reads a prefix's and a suffix's encoding, and predicts a token beside each."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock.nn
from oarlock.text.blocks import RMSNorm

Chunk = tuple[Tensor, Tensor, Tensor]
"""Of some pairs: their prefixes' rows, their suffixes' rows, and `[pairs, 2]` targets."""


class PairHead(oarlock.nn.Fused):
    """`y = Norm(z + W2 SwiGLU(W1 z))` for `z = [f; b]`. Its halves predict the next and previous.

    `[z; W1 z]` is the sum of a term of `f` and a term of `b`, so a place's term is made only once.
    """

    def __init__(self, width: int, hidden: int, vocabulary: int) -> None:
        super().__init__()
        self.from_prefix = nn.Linear(width, 2 * hidden, bias=False)
        self.from_suffix = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, 2 * width, bias=False)
        self.norm = RMSNorm(2 * width)
        self.vocabulary = oarlock.nn.LinearCrossEntropy(width, vocabulary)
        self._parts = [2 * width, hidden, hidden]
        self.compiled_halves: Callable[[PairHead, Tensor], Tensor] | None = None

    def compile_kernels(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        self.compiled_halves = compile(PairHead.halves)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "compiled_halves": None}  # It cannot be pickled.

    def prefix_terms(self, f: Tensor) -> Tensor:
        projected = self.from_prefix(f)
        return torch.cat([F.pad(f.to(projected.dtype), (0, f.shape[-1])), projected], -1)

    def suffix_terms(self, b: Tensor) -> Tensor:
        projected = self.from_suffix(b)
        return torch.cat([F.pad(b.to(projected.dtype), (b.shape[-1], 0)), projected], -1)

    def halves(self, terms: Tensor) -> Tensor:
        """`y` as `[..., 2, width]`, from the sum of a prefix's term and a suffix's."""
        z, gate, up = terms.split(self._parts, -1)
        return self.norm(z + self.down(F.silu(gate) * up)).unflatten(-1, (2, -1))

    def forward(self, f: Tensor, b: Tensor) -> Tensor:
        """`y` as `[..., 2, width]`, for encodings that broadcast against each other."""
        return self.halves(self.prefix_terms(f) + self.suffix_terms(b))

    def summed_loss(self, f: Tensor, b: Tensor, chunks: Iterable[Chunk]) -> Tensor:
        """Over pairs of rows of `f` and `b`. A pair's is the mean of its two cross-entropies."""
        layers = self.down, self.norm, self.vocabulary
        weights = [p for layer in layers for p in layer.parameters() if p.requires_grad]
        tensors = self.prefix_terms(f), self.suffix_terms(b), *weights
        return _ChunkedPairs.apply(self, chunks, torch.is_grad_enabled(), *tensors) / 2


class _ChunkedPairs(torch.autograd.Function):
    """Differentiates each chunk at once, and so keeps nothing that grows with the pairs' number."""

    @staticmethod
    def forward(
        ctx: Any, head: PairHead, chunks: Iterable[Chunk], is_training: bool, *tensors: Tensor
    ) -> Tensor:
        prefixes, suffixes, *weights = tensors
        exact = torch.promote_types(prefixes.dtype, torch.float32)
        total = prefixes.new_zeros((), dtype=exact)
        sums = [torch.zeros_like(tensor, dtype=exact) for tensor in tensors if is_training]
        halves = (is_training and head.compiled_halves) or PairHead.halves
        for i, j, targets in chunks:
            terms = prefixes.index_select(0, i).add_(suffixes.index_select(0, j))
            with torch.set_grad_enabled(is_training):
                loss = head.vocabulary(halves(head, terms.requires_grad_(is_training)), targets)
            total += loss
            if is_training:
                to_terms, *to_weights = torch.autograd.grad(loss, [terms, *weights])
                to_terms = to_terms.to(exact)
                sums[0].index_add_(0, i, to_terms)
                sums[1].index_add_(0, j, to_terms)
                for summed, gradient in zip(sums[2:], to_weights, strict=True):
                    summed += gradient
        ctx.save_for_backward(*sums)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(gradient * factor for gradient in ctx.saved_tensors)
