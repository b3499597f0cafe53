"""The task for a model that computes its own loss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from oarlock.errors import InputError, suggest
from oarlock.metrics.values import Mean


class OwnLoss:
    """The task for a model that returns its own mean loss.

    Takes the mean that `forward` returns: itself, as its `loss`, or first in a tuple.

    It is weighted by samples, or by the entries of the field `labels` that are not `ignore_index`.
    With `shift`, each sequence's first label is not scored. By default that holds for the outputs
    of `transformers` whose class is named for a causal language model.
    """

    def __init__(
        self, labels: str | None = None, ignore_index: int = -100, shift: bool | None = None
    ) -> None:
        if shift and labels is None:
            raise ValueError("shift needs labels, the name of the field that is shifted")
        self._labels = labels
        self._ignore_index = ignore_index
        self._shift = shift

    def __call__(self, output: Any, batch: Any) -> Tensor | Mean:
        loss = _loss_in(output)
        if self._labels is None:
            return loss
        names = list(batch) if isinstance(batch, Mapping) else []
        if self._labels not in names:
            hint = suggest(self._labels, names)
            raise InputError(f"task.labels: the batch has no field '{self._labels}'. {hint}")
        shift = "CausalLM" in type(output).__name__ if self._shift is None else self._shift
        count = (batch[self._labels][..., int(shift) :] != self._ignore_index).sum()
        if count:
            return Mean(loss.double() * count, count)
        _keep_gradients_zero(loss)
        return Mean(loss.flatten()[:0].sum().double(), 0)


def _keep_gradients_zero(loss: Tensor) -> None:
    """Other ranks need this backward pass, but a mean over nothing turns its zeros into NaN."""

    def cleaned(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if found is None else found.nan_to_num(0, 0, 0) for found in gradients)

    pending = [loss.grad_fn]
    seen = set()
    while pending:
        # One with nothing after it is a parameter's, and outlives the pass.
        if (node := pending.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(cleaned)
            pending += [following for following, _ in node.next_functions]


def _loss_in(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    loss = loss[0] if isinstance(loss, tuple | list) and loss else loss
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError(
            "task: own_loss found no loss in the model's output. A transformers model returns one "
            "only if it is given labels: see the run's first lines for the fields that it gets."
        )
    return loss
