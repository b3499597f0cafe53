"""Fits a pretrained model's embedding and head to a tokenizer that has other tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from oarlock.text.tokenizers import Pretrained, Tokenizer

# Rows that training never told apart are this near each other, as a share of their length.
_NEAR = 0.1
_MOST_SPARE_ROWS = 512

Read = Callable[[str, Sequence[int]], Tensor]


def fit_vocabulary(model: Any, tokenizer: Tokenizer) -> None:
    """Adds the rows that the model lacks, and tells a run with LoRA which rows it has to train."""
    layers = model.vocabulary_layers()
    rows = len(layers[0].weight)
    if tokenizer.size > rows:
        _grow(layers, rows, tokenizer.size)
        model.note_vocabulary(tokenizer.size)
    own = {id(tensor) for layer in layers for tensor in layer.parameters(recurse=False)}
    names = [name for name, tensor in model.named_parameters() if id(tensor) in own]
    if tokenizer.size > rows:
        vars(model)["grown_weights"] = dict.fromkeys(names, rows)
    vars(model)["rows_to_train"] = _RowsToTrain(names, rows, tokenizer)


def _grow(layers: Sequence[Any], rows: int, wanted: int) -> None:
    """`init_from` gives the new rows their values. In place, so that tied weights stay tied."""
    for tensor in {tensor for layer in layers for tensor in layer.parameters(recurse=False)}:
        if len(tensor) == rows:
            new = tensor.detach().mean(0).expand(wanted - rows, *tensor.shape[1:])
            grown = nn.Parameter(torch.cat([tensor.detach(), new]), tensor.requires_grad)
            torch.utils.swap_tensors(tensor, grown)
    for layer in layers:
        for size in ("num_embeddings", "out_features"):
            if getattr(layer, size, None) == rows:
                setattr(layer, size, wanted)


class _RowsToTrain:
    """Those of new tokens, and of a chat template's markers that the model never learnt."""

    def __init__(self, names: list[str], rows: int, tokenizer: Tokenizer) -> None:
        self._names = names
        self._rows = rows
        self._new = list(range(rows, tokenizer.size))
        self._markers: list[int] = []
        self._others: list[int] = []
        if isinstance(tokenizer, Pretrained) and tokenizer.has_chat_template:
            self._markers = sorted(token for token in tokenizer.turn_markers() if token < rows)
            added = [token for token in tokenizer.added_ids if token < rows]
            self._others = [*added, *range(tokenizer.size, rows)][-_MOST_SPARE_ROWS:]

    def __call__(self, read: Read) -> dict[str, list[int]]:
        untrained: set[int] = set()
        for name in self._names if self._markers else ():
            ids = sorted({*self._markers, *self._others})
            untrained.update(self._untrained(ids, read(name, ids).float()))
        rows = sorted(untrained) + self._new
        return dict.fromkeys(self._names, rows) if rows else {}

    def _untrained(self, ids: list[int], rows: Tensor) -> list[int]:
        if rows.ndim < 2:
            return []
        lengths = rows.norm(dim=1)
        nearest = torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1)
        is_untrained = (nearest <= _NEAR * lengths) | (lengths < 1e-6)
        return [token for n, token in enumerate(ids) if is_untrained[n] and token in self._markers]
