"""Compares the outcomes of two rehearsals, and tells a real difference from rounding.

A difference within the tolerance of the precision is rounding. A larger one may still be, because
some models magnify errors, or route a token elsewhere after the smallest change. So it is measured
against a third rehearsal, which has the first one's cut and small errors in every layer.
"""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from oarlock.distributed.mesh import Mesh
from oarlock.engine.independence.rehearsal import Outcome, TensorChange
from oarlock.engine.whole_batch.merge_rules import RULES_ACROSS_RANKS, Rule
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
            return cls(5e-7, 1e-6, 2e-7)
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
        pair = [first.values[name], second.values[name]]
        values = torch.tensor(pair, dtype=torch.float64, device="cpu")
        aspect = Aspect("loss") if name == "loss" else Aspect("metric", name)
        own[tuple(aspect)] = (_relative(values[0], values[1], _SMALLEST_SCALE), "")
    unequal = _tensors_unequal_between_ranks(first, mesh)
    for name in first.tensors.keys() & second.tensors.keys():
        changes = first.tensors[name], second.tensors[name]
        # Rules are not judged by a tensor that has not changed.
        if any(bool(values.any()) for change in changes for values in change.by_rule.values()):
            for rule in changes[0].by_rule.keys() | changes[1].by_rule.keys():
                is_unequal = rule == "last" and name in unequal
                size = math.inf if is_unequal else _compare_changes(*changes, rule)
                own["tensor", name, rule] = (size, "")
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


def _tensors_unequal_between_ranks(outcome: Outcome, mesh: Mesh) -> set[str]:
    """Returns the tensors whose copies the rule `last` would leave with different values."""
    own = [
        (name, repr(change.by_rule["last"].tolist()))
        for name, change in outcome.tensors.items()
        if "last" in change.by_rule and not change.is_split
    ]
    versions = {item for items in mesh.all_gather_distinct(own) for item in items}
    counts = Counter(name for name, _ in versions)
    return {name for name, count in counts.items() if count > 1}


def _compare_changes(first: TensorChange, second: TensorChange, rule: Rule) -> float:
    """Compares two changes of a tensor. One that does not depend on the samples has to be exact."""
    if rule not in first.by_rule or rule not in second.by_rule:
        return math.inf
    size = _relative(first.by_rule[rule], second.by_rule[rule], 0)
    if rule == "last":
        return size and math.inf
    distance = float((first.by_rule[rule] - second.by_rule[rule]).nan_to_num(0, 0, 0).norm())
    return 0.0 if distance <= first.rounding and size < math.inf else size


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


def likely_sums(first: Mapping[str, float], second: Mapping[str, float], finer: float) -> set[str]:
    """Returns the values that shrink as a sum would, in a cut that has `finer` times the passes."""
    return {
        name
        for name in first.keys() & second.keys()
        if math.isclose(first[name], second[name] * finer, rel_tol=0.15)
    }


def choose_rules(
    differences: Differences, real: Differences
) -> tuple[dict[str, list[Rule]], Differences]:
    """Returns the rules that fit each changed tensor, and the real differences that are left.

    `real` has those of the `differences` that are beyond rounding.
    """
    rules: dict[str, list[Rule]] = {}
    left = {aspect: size for aspect, size in real.items() if aspect.kind != "tensor"}
    for name in dict.fromkeys(aspect.name for aspect in differences if aspect.rule):
        aspects = (Aspect("tensor", name, rule) for rule in ("last", *RULES_ACROSS_RANKS))
        tried = [aspect for aspect in aspects if aspect in differences]
        fitting = [aspect.rule for aspect in tried if aspect.rule and aspect not in real]
        if not fitting:
            left[Aspect("tensor", name)] = real[tried[0]]
        elif "mean" in fitting:  # With passes of one size, no batch would tell it from `any`.
            rules[name] = ["mean"]
        else:
            rules[name] = fitting
    return rules, left
