"""The rules by which the results of several passes are merged, for a tensor that they change."""

from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

Rule = Literal["last", "mean", "any", "sum", "max", "min"]
"""How the results of the passes are merged.

- `last` takes each element from the rank's last pass that changed it, and needs no traffic. It
  suits a change of a weight that does not depend on the samples, as a momentum encoder's.
- `mean` weights the passes by their samples. It suits a buffer's change that does not depend on the
  samples, as spectral norm's, and a moving average of a mean over the samples.
- `any` takes each element from the passes that changed it, as for an embedding's `max_norm`.
- `sum` adds up the changes, as for a count of tokens.
- `max` and `min` suit a running extreme.
"""

RULES_ACROSS_RANKS: tuple[Rule, ...] = ("mean", "any", "sum", "max", "min")


class Merge:
    """Merges, by one rule, what the passes of a step make of a tensor."""

    def __init__(self, rule: Rule, initial: Tensor) -> None:
        self._rule = rule
        self._initial = initial
        if rule == "last":
            self._state = initial
        elif rule in ("max", "min"):
            # The second row is the negated minimum, so that one all-reduce finds both extremes.
            self._state = torch.stack([_as_real(initial), -_as_real(initial)])
        else:
            # For `any`, the second row counts the passes that have changed each element.
            rows = 2 if rule == "any" else 1
            self._state = _as_real(initial).new_zeros(rows, *_as_real(initial).shape)

    def add(self, result: Tensor, share: float) -> None:
        """Adds the result of a pass that has this share of the batch's samples."""
        if self._rule == "last":
            self._state = torch.where(_differs(self._initial, result), result, self._state)
        elif self._rule in ("max", "min"):
            self._state = self._state.maximum(torch.stack([_as_real(result), -_as_real(result)]))
        else:
            change = change_between(self._initial, result)
            self._state[0] += change * share if self._rule == "mean" else change
            if self._rule == "any":
                self._state[1] += change != 0

    def start_all_reduce(self, group: dist.ProcessGroup, sums: list[Tensor]) -> None:
        """Merges over the ranks, or for a sum adds its state to those that the caller will sum."""
        if self._rule in ("max", "min"):
            self._state = self._state.contiguous()
            dist.all_reduce(self._state, dist.ReduceOp.MAX, group)
        elif self._rule != "last":
            sums.append(self._state)

    def is_possible(self) -> bool:
        """Returns False for a maximum that a pass has lowered, or a minimum that one has raised."""
        if self._rule == "max":
            return are_equal(-self._state[1], _as_real(self._initial))
        return self._rule != "min" or are_equal(self._state[0], _as_real(self._initial))

    def result(self) -> Tensor:
        """Returns the merged value, in the tensor's own dtype."""
        if self._rule == "last":
            return self._state
        merged = -self._state[1] if self._rule == "min" else self._state[0]
        if self._rule not in ("max", "min"):
            initial = _as_real(self._initial)
            change = merged / self._state[1].clamp(min=1) if self._rule == "any" else merged
            merged = torch.where(change != 0, _finite(initial) + change, initial)
        if self._initial.is_complex():
            merged = torch.view_as_complex(merged.contiguous())
        elif not self._initial.is_floating_point():
            merged = merged.round()
        return merged.to(self._initial.dtype)


def change_between(initial: Tensor, result: Tensor) -> Tensor:
    """Returns how much each element has changed, in real numbers."""
    initial = _as_real(initial)
    result = _as_real(result)
    return torch.where(_differs(initial, result), result - _finite(initial), 0)


def rounding_of(tensor: Tensor) -> float:
    """Returns how far apart two equal changes of a tensor may end up, once they are stored."""
    if not tensor.is_floating_point() and not tensor.is_complex():
        return 0.0
    return 4 * torch.finfo(tensor.dtype).eps * float(_finite(_as_real(tensor)).norm())


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Returns whether two tensors have the same values. NaN is equal to itself."""
    return not _differs(first, second).any()


def _differs(first: Tensor, second: Tensor) -> Tensor:
    return (first != second) & ~(first.isnan() & second.isnan())


def _as_real(tensor: Tensor) -> Tensor:
    """Returns the values in fp64, unless that would double the memory of a large tensor."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    is_large = real.numel() > 2**20 and real.is_floating_point()
    return real.to(torch.promote_types(real.dtype, torch.float32 if is_large else torch.float64))


def _finite(tensor: Tensor) -> Tensor:
    """Replaces infinity and NaN, with which a buffer may mark that it is not set yet, by zero."""
    return tensor.nan_to_num(0, 0, 0)
