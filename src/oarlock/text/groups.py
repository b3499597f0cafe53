"""Samples that are groups of sequences: a pair of answers, or the completions of one prompt.

A group's `tokens` and `targets` are shaped `[sequences, length]`. Each target is the id that
follows its token, or `IGNORED` outside the completion. They are not called `labels`, because a
model that is given those returns its summed loss, and these tasks need each token's own.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import oarlock
from oarlock.text.datasets.base import IGNORED

Group = dict[str, Tensor]

# These are the names under which models keep a rate that they pass to `F.dropout` or to attention.
_DROPOUT_RATES = ("dropout", "attention_dropout", "activation_dropout", "hidden_dropout")


def group_of(prompt: Sequence[int], completions: Sequence[Sequence[int]]) -> Group:
    """Returns the `tokens` and `targets` of a prompt's completions, padded to the longest."""
    length = len(prompt) + max(map(len, completions)) - 1
    tokens = torch.full((len(completions), length), prompt[0], device="cpu")
    targets = torch.full_like(tokens, IGNORED)
    for row, completion in enumerate(completions):
        ids = torch.tensor([*prompt, *completion], device="cpu")
        tokens[row, : len(ids) - 1] = ids[:-1]
        targets[row, len(prompt) - 1 : len(ids) - 1] = ids[len(prompt) :]
    return {"tokens": tokens, "targets": targets}


def collate_groups(groups: Sequence[Mapping[str, Tensor]]) -> Group:
    """Returns a batch with a row for each sequence, in which a group's rows are adjacent.

    A field has a value for each sequence, or one for each token. The latter are padded with zeros,
    and `targets` with `IGNORED`.
    """
    length = max(group["tokens"].shape[1] for group in groups)

    def padded(name: str, field: Tensor) -> Tensor:
        if field.ndim == 1:
            return field
        return F.pad(field, (0, length - field.shape[1]), value=IGNORED if name == "targets" else 0)

    return {name: torch.cat([padded(name, group[name]) for group in groups]) for name in groups[0]}


def token_log_probabilities(logits: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
    """Returns the log-probability of each target, in at least fp32, and 0 where it is `IGNORED`.

    At a temperature of 1, a run computes this without holding all the logits in memory.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if temperature != 1:
        logits = logits / temperature
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return -losses.view(targets.shape)


def score_groups(
    model: Callable[[Tensor], Tensor],
    groups: Sequence[Group],
    ranks: oarlock.DataRanks,
    temperature: float = 1.0,
) -> list[Tensor]:
    """Returns each group's `token_log_probabilities` under a model, in `prepare_samples`."""

    def score(some: list[Group]) -> list[Tensor]:
        batch = collate_groups(some)
        logits = model(batch["tokens"].to(ranks.device))
        scores = token_log_probabilities(logits, batch["targets"].to(ranks.device), temperature)
        parts = scores.split([len(group["tokens"]) for group in some])
        return [
            part[:, : group["tokens"].shape[1]].clone()
            for part, group in zip(parts, some, strict=True)
        ]

    # Groups of like length share a pass, and each rank gets short ones as well as long ones.
    by_length = sorted(range(len(groups)), key=lambda index: groups[index]["tokens"].shape[1])
    order = [index for rank in range(ranks.count) for index in by_length[rank :: ranks.count]]
    inputs = [{name: groups[index][name] for name in ("tokens", "targets")} for index in order]
    scores = dict(zip(order, ranks.map(score, inputs, ranks.micro), strict=True))
    return [scores[index] for index in range(len(groups))]


def disable_dropout(model: nn.Module) -> None:
    """Sets a model's dropout rates to 0, so that training scores a text as evaluation does."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in _DROPOUT_RATES:
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 0.0)
