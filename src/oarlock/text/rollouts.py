"""Samples several completions for each of many prompts at once, with a key-value cache.

All sequences stand at the same position, so no model needs a padding mask. The model first reads as
many tokens of each prompt as the shortest has. It then goes on one token at a time, and a longer
prompt supplies its own next token until it has ended. A sequence that has stopped leaves the batch.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from oarlock.text.generation import Sampler, extend_cache, new_cache


class Completion(NamedTuple):
    """What a model has added to a prompt.

    Attributes:
        ids: The tokens, with the stop token if there was one.
        log_probabilities: The model's log-probability for each of them, at the sampler's
            temperature but without its `top_k` and `top_p`.
        has_stopped: Whether it ends with a stop token, and was not cut off.
    """

    ids: list[int]
    log_probabilities: list[float]
    has_stopped: bool


def sample_completions(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    draws: Tensor,
    sampler: Sampler,
    stops: Collection[int],
    vocabulary: int,
    keep_going: Callable[[bool], bool] = bool,
) -> list[list[Completion]]:
    """Returns a group of completions for each prompt. None depends on the other prompts.

    Args:
        model: Returns logits. If it has a `length`, a completion is cut off when that is reached.
        prompts: The ids of each prompt.
        draws: Uniform numbers on the model's device, shaped `[prompts, completions, tokens]`. The
            last size is the most tokens in a completion.
        sampler: Chooses each token.
        stops: The tokens that end a completion.
        vocabulary: The tokenizer's size. Any classes beyond it are padding, and are never chosen.
        keep_going: `DataRanks.keep_going`, if other ranks sample from the same sharded model.
    """
    device = draws.device
    _, group_size, max_tokens = draws.shape
    draws = draws.flatten(0, 1)
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
    starts = lengths.repeat_interleave(group_size)
    longest = max(map(len, prompts)) + max_tokens
    limits = (starts + max_tokens).clamp(max=getattr(model, "length", longest) + 1)
    padded = [[*prompt, *[0] * (longest - len(prompt))] for prompt in prompts]
    tokens = torch.tensor(padded, device=device).repeat_interleave(group_size, 0)
    log_probabilities = torch.zeros(tokens.shape, dtype=torch.float64, device=device)
    stop_ids = torch.tensor(sorted(stops), dtype=torch.long, device=device)
    ends = torch.zeros_like(starts)

    position = min(map(len, prompts))
    predictor = _Predictor(model)
    # A group's sequences are alike so far, so the model reads each prompt only once.
    logits = predictor.next_logits(tokens[::group_size, :position])
    rows = torch.arange(len(tokens), device=device)
    kept = rows // group_size
    logits = logits[kept]
    while True:
        offsets = position - starts[rows]
        is_sampled = offsets >= 0
        chosen = sampler(logits[:, :vocabulary], draws[rows, offsets.clamp(min=0)])
        chosen = torch.where(is_sampled, chosen, tokens[rows, position])
        tokens[rows, position] = chosen
        scores = (logits / (sampler.temperature or 1)).log_softmax(-1)
        log_probabilities[rows, position] = scores.gather(1, chosen[:, None])[:, 0].double()
        position += 1
        ends[rows] = position
        has_ended = is_sampled & (torch.isin(chosen, stop_ids) | (position >= limits[rows]))
        rows = rows[~has_ended]
        kept = kept[~has_ended]
        if not len(rows):
            break
        keep_going(True)
        predictor.keep(kept)
        logits = predictor.next_logits(tokens[rows, :position])
        kept = torch.arange(len(rows), device=device)
    while keep_going(False):
        model(tokens[:1, :1])

    completions = []
    spans = zip(starts.tolist(), ends.tolist(), strict=True)
    for ids, scores, (start, end) in zip(tokens.cpu(), log_probabilities.cpu(), spans, strict=True):
        added = ids[start:end].tolist()
        completions.append(Completion(added, scores[start:end].tolist(), added[-1] in stops))
    return [completions[first : first + group_size] for first in range(0, len(tokens), group_size)]


class _Predictor:
    """Gives a model a batch of sequences that grow, through a cache if the model takes one."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._cache = new_cache(model)
        self._cached_shape = (0, 0)

    def next_logits(self, tokens: Tensor) -> Tensor:
        """Returns the logits for the token after each row of `tokens`, in at least fp32."""
        if self._cache is None:
            logits = self._model(tokens)
        else:
            logits = extend_cache(self._model, tokens[:, self._cached_shape[1] :], self._cache)
            self._cached_shape = (len(tokens), tokens.shape[1])
        # Unlike a slice, an index spares the output layer the other positions.
        rows = torch.arange(len(tokens), device=tokens.device)
        last = logits[rows, torch.full_like(rows, logits.shape[1] - 1)]
        return last.to(torch.promote_types(last.dtype, torch.float32))

    def keep(self, rows: Tensor) -> None:
        """Says which rows of the latest call the rows of the next call continue."""
        if self._cache is None or rows.tolist() == list(range(self._cached_shape[0])):
            return
        if not (hasattr(self._cache, "keep") and self._cache.keep(rows)):
            self._cache = new_cache(self._model)
            self._cached_shape = (0, 0)
