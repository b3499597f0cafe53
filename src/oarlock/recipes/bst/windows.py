"""A batch of token windows, with the masks that are needed to read it in both directions.

A sample is a window cut from a stream of documents, in which one end-of-text token closes each
document and opens the next. The datasets give it in the form that a next-token model needs: as
`tokens`, and as `labels` that are shifted by one. A model that also reads backward needs the whole
window, so `TokenWindows` joins the two again.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import oarlock
from oarlock.text import IGNORED


def documents_and_positions(is_start: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the number of each token's document, and the token's position in that document.

    Args:
        is_start: `[samples, length]`, true at the first token of every document.
    """
    positions = torch.arange(is_start.shape[1], device=is_start.device)
    documents = is_start.cumsum(1)
    document_starts = (positions * is_start).cummax(1).values
    return documents, positions - document_starts


def next_true_index(mask: Tensor) -> Tensor:
    """Returns, for each position of each row, the first position from there on that is true.

    Where no true position follows, the result is the row's last position. For example, the row
    `[0, 1, 0, 0]` gives `[1, 1, 3, 3]`.
    """
    positions = torch.arange(mask.shape[1], device=mask.device)
    candidates = torch.where(mask, positions, len(positions) - 1)
    return candidates.flip(1).cummin(1).values.flip(1)


@dataclass(frozen=True)
class TokenWindows:
    """The windows of a batch. Every tensor is shaped `[samples, length + 1]`.

    Attributes:
        tokens: The batch's `tokens`, followed by the last of its `labels`.
        is_end: True at each end-of-text token.
        is_stop: True at the positions that no suffix reaches past: each end-of-text, the last
            token of the window, and any padding after that token.
        is_prefix: True at each position `i` where a prefix may end, because the token after it is
            scored. It is false at the first `context_length` positions and in padding.
    """

    tokens: Tensor
    is_end: Tensor
    is_stop: Tensor
    is_prefix: Tensor
    _on_host: "TokenWindows | None" = None

    @classmethod
    def from_batch(
        cls, tokens: Tensor, labels: Tensor, end_of_text: int, context_length: int
    ) -> "TokenWindows":
        """Builds the windows from a batch's `tokens` and `labels`, both `[samples, length]`."""
        on_host = None
        if not tokens.is_cpu and not tokens.is_meta:
            host_tokens = oarlock.on_host(tokens)
            host_labels = oarlock.on_host(labels)
            on_host = cls.from_batch(host_tokens, host_labels, end_of_text, context_length)
        is_prefix = F.pad(labels != IGNORED, (0, 1))
        # Labels come first, because a label holds the real token even where the input has padding.
        next_tokens = torch.where(is_prefix[:, :-1], labels, tokens.roll(-1, 1))
        all_tokens = torch.cat([tokens[:, :1], next_tokens], 1)
        is_end = all_tokens == end_of_text
        nothing_follows = is_prefix.flip(1).cumsum(1).flip(1) == 0
        is_prefix[:, :context_length] = False
        return cls(all_tokens, is_end, is_end | nothing_follows, is_prefix, on_host)

    @property
    def on_host(self) -> "TokenWindows":
        """The same windows on the CPU. Read sizes from these, so that no step waits for a GPU."""
        return self._on_host or self

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copies a tensor that was computed from `on_host` to the device of these windows."""
        if self.tokens.is_cuda:
            # Before it copies from pageable memory, CUDA may wait for all of its queued work.
            tensor = tensor.pin_memory()
        return tensor.to(self.tokens.device, non_blocking=True)

    def next_labels(self, min_gap: int) -> Tensor:
        """Returns the token after each position but the last, or `IGNORED` where it is not scored.

        Only pairs with `j - i = 1` teach where a document ends, so with a larger `min_gap`
        end-of-text is not scored.
        """
        is_scored = self.is_prefix[:, :-1]
        if min_gap != 1:
            is_scored = is_scored & ~self.is_end[:, 1:]
        return self.tokens[:, 1:].masked_fill(~is_scored, IGNORED)

    def previous_labels(self, min_gap: int) -> Tensor:
        """Returns the token before each position but the first, or `IGNORED`.

        A token is scored here only if `next_labels` scores it too.
        """
        labels = F.pad(self.next_labels(min_gap)[:, :-1], (1, 0), value=IGNORED)
        return labels.masked_fill(~self.is_prefix[:, :-1], IGNORED)

    def draw_uniforms(self, context: oarlock.Context | None) -> Tensor:
        """Returns two uniform random numbers for each position, as `[samples, 2, length + 1]`.

        In a run, `context` derives the numbers from each sample's position in the data order, so
        they do not depend on how the batch is split over ranks. If `context` is None, they come
        from PyTorch's global generator.
        """
        samples, positions = self.tokens.shape
        if context is None:
            return torch.rand(samples, 2, positions, device=self.tokens.device)
        return context.rand(2, positions, on_host=self.tokens.is_cpu)
