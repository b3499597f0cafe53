"""The built-in task `own_loss`, for a model that computes its own loss."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from oarlock.errors import InputError, suggest
from oarlock.metrics.values import Mean


class OwnLoss:
    """The task for a model that returns its own mean loss.

    The model's `forward` may return the loss itself, an object or mapping with a `loss`, or a tuple
    that starts with the loss. By default each micro-batch's loss is weighted by its number of
    samples.

    Args:
        labels: The name of the batch's field of labels. If it is given, the loss is weighted by the
            number of labels that are not `ignore_index`.
        ignore_index: The label that the model does not score.
        shift: Whether the model leaves each sequence's first label unscored. By default this is
            true if the name of the output's class contains "CausalLM", as it does for the causal
            language models of `transformers`.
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
        loss = _find_loss(output)
        if self._labels is None:
            return loss
        fields = list(batch) if isinstance(batch, Mapping) else []
        if self._labels not in fields:
            hint = suggest(self._labels, fields)
            raise InputError(f"task.labels: the batch has no field '{self._labels}'. {hint}")
        shift = "CausalLM" in type(output).__name__ if self._shift is None else self._shift
        count = (batch[self._labels][..., int(shift) :] != self._ignore_index).sum()
        if count or not loss.isnan():
            return Mean(loss.double() * count, count)
        # With no label to score the loss is NaN. An empty sum is zero, and still has a graph.
        _zero_nan_gradients(loss)
        return Mean(loss.flatten()[:0].sum().double(), 0)


def _zero_nan_gradients(loss: Tensor) -> None:
    """Hooks every node behind the loss, to replace the gradients that are not finite with zeros.

    The other ranks need this rank to run its backward pass even if it has no labels. But the
    backward pass of a mean over nothing turns a gradient of zero into NaN.
    """

    def replace_with_zeros(
        gradients: tuple[Tensor | None, ...], _: object
    ) -> tuple[Tensor | None, ...]:
        return tuple(None if grad is None else grad.nan_to_num(0, 0, 0) for grad in gradients)

    pending = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        # A node with no successors accumulates a parameter's gradient. Later steps may reuse that
        # node, so it gets no hook.
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(replace_with_zeros)
            pending += [successor for successor, _ in node.next_functions]


def _find_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, tuple | list) and loss:
        loss = loss[0]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError(
            "task: own_loss found no loss in the model's output. A transformers model returns one "
            "only if it is given labels: see the run's first lines for the fields that it gets."
        )
    return loss
