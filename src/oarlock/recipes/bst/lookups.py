"""Two optional layers that let a small encoder learn a chain of lookups quickly.

To follow an edge `7,2` of a graph from 2 back to 7, attention has to find the token 2 and return
the token before it. A plain transformer must first learn to copy each token to its neighbour, and
must then learn the lookup again in a later block for each further edge. The loss hardly moves while
it waits for each of those. `NeighbourMixer` does the copying from the start, and `LoopedBlock` uses
one set of weights for all the lookups of a chain.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock.nn
from oarlock.text.blocks import Cache, RMSNorm, Rotary, SwiGLU


class NeighbourMixer(nn.Module):
    """A causal convolution that adds a linear map of the `count` tokens before to each token."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.count = count
        self.mix = nn.Linear(count * width, width, bias=False)

    def forward(self, x: Tensor, positions: Tensor | None, cache: Cache | None) -> Tensor:
        """Mixes the embeddings `x`, which are `[samples, length, width]`.

        Args:
            positions: Each token's position in its document. Documents are not mixed.
            cache: Holds the embeddings of earlier tokens, when generating.
        """
        length = x.shape[1]
        history = x
        if cache is not None:
            # The embeddings are stored as the keys of a single head, which has no values.
            history = cache.extend(self, x[:, None], x[:, None, :, :0])[0][:, 0]
        padded = F.pad(history, (0, 0, self.count, 0))
        neighbours = []
        for distance in range(1, self.count + 1):
            neighbour = padded[:, -length - distance : -distance]
            if positions is not None:
                neighbour = neighbour * (positions >= distance)[..., None]
            neighbours.append(neighbour)
        return x + self.mix(torch.cat(neighbours, -1))


class LoopedBlock(nn.Module):
    """A transformer block that is applied `loops` times, with the same keys and values each time.

    The keys and values come from the block's input. Only the queries change from loop to loop, so
    the loops need to run only at the positions whose output is wanted.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        hidden: int,
        rotary: Rotary,
        qk_norm: bool,
        dropout: float,
        loops: int,
    ) -> None:
        super().__init__()
        self.head_size = width // heads
        self.dropout = dropout
        self.loops = loops
        self.input_norm = RMSNorm(width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.key_norm = RMSNorm(self.head_size) if qk_norm else nn.Identity()
        self.attention_norm = RMSNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.query_norm = RMSNorm(self.head_size) if qk_norm else nn.Identity()
        self.rotary = rotary
        self.attend = oarlock.nn.Attention()
        self.out = nn.Linear(width, width, bias=False)
        self.feed_forward_norm = RMSNorm(width)
        self.feed_forward = SwiGLU(width, hidden)

    def forward(
        self,
        x: Tensor,
        documents: Tensor | None,
        positions: Tensor | None,
        cache: Cache | None,
        skip: int,
    ) -> Tensor:
        """Transforms `[samples, length, width]`, and returns all but the first `skip` positions.

        The other arguments are those of an ordinary `Block`.
        """
        output_length = x.shape[1] - skip
        start = 0 if cache is None else cache.length(self)
        key, value = self._split_heads(self.key_value(self.input_norm(x))).chunk(2, 2)
        key = self.rotary(self.key_norm(key), positions, start).transpose(1, 2)
        value = value.transpose(1, 2)
        if cache is not None:
            key, value = cache.extend(self, key, value)
        if documents is None:  # A mask of documents needs a query at every position.
            x = x[:, skip:]
            start += skip
        for _ in range(self.loops):
            query = self._split_heads(self.query(self.attention_norm(x)))
            query = self.rotary(self.query_norm(query), positions, start).transpose(1, 2)
            attended = self.attend(query, key, value, documents)
            update = self.out(attended.transpose(1, 2).flatten(2))
            x = x + F.dropout(update, self.dropout, self.training)
            update = self.feed_forward(self.feed_forward_norm(x))
            x = x + F.dropout(update, self.dropout, self.training)
        return x[:, -output_length:]

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_size))
