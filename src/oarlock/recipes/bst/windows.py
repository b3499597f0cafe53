"""A batch of packed documents, as each reading direction sees it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import oarlock
from oarlock.text import IGNORED


def documents_and_positions(opens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's document and its place there, where `opens` marks every document's first."""
    places = torch.arange(opens.shape[1], device=opens.device)
    return opens.cumsum(1), places - (places * opens).cummax(1).values


def next_marked(marks: Tensor) -> Tensor:
    """For each place, the first marked one from there on, or else the last of all."""
    places = torch.arange(marks.shape[1], device=marks.device)
    return torch.where(marks, places, len(places) - 1).flip(1).cummin(1).values.flip(1)


@dataclass(frozen=True)
class TokenWindows:
    """All are `[samples, length + 1]`: the batch's tokens, and the label of the last."""

    tokens: Tensor
    is_end: Tensor
    """End-of-text, which closes one document and opens the next."""
    stops: Tensor
    """No suffix reaches past these: end-of-text, the last token, and any padding after it."""
    is_prefix: Tensor
    """The places `i` whose next token is scored."""
    _on_host: "TokenWindows | None" = None

    @classmethod
    def from_batch(
        cls, tokens: Tensor, labels: Tensor, end_of_text: int, context_length: int
    ) -> "TokenWindows":
        on_host = None
        if not tokens.is_cpu and not tokens.is_meta:
            sources = oarlock.on_host(tokens), oarlock.on_host(labels)
            on_host = cls.from_batch(*sources, end_of_text, context_length)
        is_prefix = F.pad(labels != IGNORED, (0, 1))
        # A label holds the token itself even where the input has padding in its place.
        following = torch.where(is_prefix[:, :-1], labels, tokens.roll(-1, 1))
        whole = torch.cat([tokens[:, :1], following], 1)
        is_end = whole == end_of_text
        nothing_follows = is_prefix.flip(1).cumsum(1).flip(1) == 0
        is_prefix[:, :context_length] = False
        return cls(whole, is_end, is_end | nothing_follows, is_prefix, on_host)

    @property
    def on_host(self) -> "TokenWindows":
        """The same on the CPU. Sizes are read from these, so that no step waits for a GPU."""
        return self._on_host or self

    def to_device(self, tensor: Tensor) -> Tensor:
        """Sends a tensor that was made from `on_host` to where these windows are."""
        if self.tokens.is_cuda:  # CUDA may finish all its work before it copies pageable memory.
            tensor = tensor.pin_memory()
        return tensor.to(self.tokens.device, non_blocking=True)

    def next_labels(self, min_gap: int) -> Tensor:
        """`[samples, length]`. Only a gap of 1 teaches where a document ends."""
        scored = self.is_prefix[:, :-1]
        scored = scored if min_gap == 1 else scored & ~self.is_end[:, 1:]
        return self.tokens[:, 1:].masked_fill(~scored, IGNORED)

    def previous_labels(self, min_gap: int) -> Tensor:
        """The same for the places from 1 on. Those tokens are scored that `next_labels` scores."""
        labels = F.pad(self.next_labels(min_gap)[:, :-1], (1, 0), value=IGNORED)
        return labels.masked_fill(~self.is_prefix[:, :-1], IGNORED)

    def draws(self, context: oarlock.Context | None) -> Tensor:
        """Two uniform numbers for each place, `[samples, 2, length + 1]`. A run keys them."""
        samples, places = self.tokens.shape
        if context is None:
            return torch.rand(samples, 2, places, device=self.tokens.device)
        return context.rand(2, places, on_host=self.tokens.is_cpu)
