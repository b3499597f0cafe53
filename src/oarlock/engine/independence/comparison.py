"""Compares the outcomes of two rehearsals, and tells a real difference from rounding.

A difference within the tolerance of the precision is rounding. A larger one may still be, because
some models magnify errors, or route a token elsewhere after the smallest change. So it is measured
against a third rehearsal, which has the first one's cut and small errors in every layer.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from oarlock.distributed.mesh import Mesh
from oarlock.engine.independence.rehearsal import Outcome
from oarlock.engine.whole_batch.changed_tensors import RULES, Rule
from oarlock.settings import Settings

# A difference counts if it is this many times what the added errors cause.
_NOISE_MARGIN = 3
# A loss or a metric that is smaller than this may be what is left when larger numbers cancel.
_SMALLEST_SCALE = 0.1
# The same holds for a gradient that is smaller than this share of the model's largest.
_SMALLEST_GRADIENT_SHARE = 0.01


class Tolerance(NamedTuple):
    """What rounding may cause in one precision, relative to the size of what is compared.

    Attributes:
        tensors: The difference in a gradient, an output, a buffer or the loss.
        metrics: The difference in a metric, which may count decisions that rounding can flip.
        noise: The size of the errors that are added to each layer's output.
    """

    tensors: float
    metrics: float
    noise: float

    @classmethod
    def of(cls, settings: Settings) -> "Tolerance":
        """Returns the tolerance of a run. Models compute some parts in fp32, even in fp64."""
        if settings.precision == "fp64":
            return cls(1e-7, 1e-6, 2e-7)
        if settings.precision == "fp32" and not settings.tf32:
            return cls(2e-5, 1e-3, 1e-5)
        return cls(1e-2, 0.2, 4e-3) if settings.precision == "bf16" else cls(2e-3, 0.1, 1e-3)


class Aspect(NamedTuple):
    """Something that is compared. A metric and a tensor have a name, and a tensor a rule too."""

    kind: Literal["loss", "metric", "gradient", "output", "tensor"]
    name: str = ""
    rule: Rule | None = None


class Difference(NamedTuple):
    """A relative difference, and for the gradients the parameter in which it is largest."""

    size: float
    where: str = ""


Differences = dict[Aspect, Difference]


def compare(first: Outcome, second: Outcome, mesh: Mesh, may_overflow: bool) -> Differences:
    """Returns the largest difference on any rank, for each aspect. All ranks call this together.

    With `may_overflow`, as in fp16, a gradient that is not finite is not compared.
    """
    own: dict[Any, tuple[float, str]] = {}
    for name in first.values.keys() & second.values.keys():
        values = torch.tensor([first.values[name], second.values[name]], dtype=torch.float64)
        aspect = Aspect("loss") if name == "loss" else Aspect("metric", name)
        own[tuple(aspect)] = (_relative(values[0], values[1], _SMALLEST_SCALE), "")
    for name in first.tensors.keys() & second.tensors.keys():
        initial, first_values = first.tensors[name]
        for rule in RULES:
            size = _relative_change(initial, first_values[rule], second.tensors[name][1][rule])
            # The minimum of values that only grow is the first one, on any cut.
            is_lost = first_values[rule].equal(initial) and not first_values["any"].equal(initial)
            own["tensor", name, rule] = (
                math.inf if is_lost and rule in ("max", "min") else size,
                "",
            )
    own["gradient", "", None] = _compare_gradients(first, second, mesh, may_overflow)
    own["output", "", None] = (_compare_outputs(first, second), "")

    differences: Differences = {}
    for by_aspect in mesh.all_gather_object(list(own.items())):
        for key, value in by_aspect:
            aspect = Aspect(*key)
            differences[aspect] = max(Difference(*value), differences.get(aspect, Difference(0)))
    return dict(sorted(differences.items(), key=repr))


def _compare_gradients(
    first: Outcome, second: Outcome, mesh: Mesh, may_overflow: bool
) -> tuple[float, str]:
    norms = [float(gradient.nan_to_num(0, 0, 0).norm()) for gradient in first.gradients.values()]
    smallest_scale = _SMALLEST_GRADIENT_SHARE * max(mesh.all_gather_object(max(norms, default=0.0)))
    largest = (0.0, "")
    for name, either in (first.gradients | second.gradients).items():
        pair = [o.gradients.get(name, torch.zeros_like(either)) for o in (first, second)]
        if not may_overflow or all(gradient.isfinite().all() for gradient in pair):
            largest = max(largest, (_relative(pair[0], pair[1], smallest_scale), name))
    return largest


def _compare_outputs(first: Outcome, second: Outcome) -> float:
    """Compares the outputs of the samples that this rank has in both cuts, padded alike."""
    pairs = [
        (row[1:], second.outputs[position][1:])
        for position, row in first.outputs.items()
        if position in second.outputs and row[0] == second.outputs[position][0]
    ]
    if not pairs:
        return 0.0
    ones, others = zip(*pairs, strict=True)
    return _relative(torch.cat(ones), torch.cat(others), 0)


def _relative_change(initial: Tensor, first: Tensor, second: Tensor) -> float:
    """Compares two changes of a tensor. The tensor's own rounding sets a floor to their scale."""
    initial = initial.nan_to_num(0, 0, 0)
    return _relative(first - initial, second - initial, 0.02 * float(initial.norm()))


def _relative(first: Tensor, second: Tensor, smallest_scale: float) -> float:
    """Returns the distance of two tensors, relative to the larger. NaN is equal to itself."""
    is_finite = first.isfinite()
    if first.shape != second.shape or not torch.equal(is_finite, second.isfinite()):
        return math.inf
    first = first[is_finite]
    second = second[is_finite]
    distance = float((first - second).norm())
    return distance and distance / max(float(first.norm()), float(second.norm()), smallest_scale)


def beyond_rounding(
    differences: Differences, tolerance: Tolerance, noise: Mapping[Aspect, Difference]
) -> Differences:
    """Returns the differences that neither the tolerance nor the added errors explain."""
    real = {}
    for aspect, difference in differences.items():
        limit = tolerance.metrics if aspect.kind == "metric" else tolerance.tensors
        caused = noise.get(aspect, Difference(0)).size
        # Such a metric is a time, or jumps at the least change, and so tells nothing of the cut.
        is_erratic = aspect.kind == "metric" and caused > limit
        if difference.size > max(limit, _NOISE_MARGIN * caused) and not is_erratic:
            real[aspect] = difference
    return real


def choose_rules(differences: Differences, names: list[str]) -> tuple[dict[str, Rule], Differences]:
    """Returns the first rule that fits each changed tensor, and the differences that are left.

    `differences` has only those that are beyond rounding.
    """
    rules = {}
    left = {aspect: size for aspect, size in differences.items() if aspect.kind != "tensor"}
    for name in names:
        fitting = (rule for rule in RULES if Aspect("tensor", name, rule) not in differences)
        rule = next(fitting, None)
        if rule is None:
            left[Aspect("tensor", name)] = differences[Aspect("tensor", name, "mean")]
        else:
            rules[name] = rule
    return rules, left
