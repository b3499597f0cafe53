"""Compares a trial with the reference: its weights, samples, losses and gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor

from oarlock.check.trial import STEPS, Trial
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.storage import open_store

# The largest relative difference that counts as the same. A model that computes partly in fp32
# differs from the reference by about 1e-7, and a real fault causes a far larger difference.
TOLERANCE = 1e-5
# A gradient element below this fraction of the step's largest one may be only rounding error. Adam
# turns even such a gradient into a full-sized update, so a weight element that got one in any step
# is not compared.
_NOISE_SHARE = 1e-5


class Aspect(StrEnum):
    """What a finding is about. The values are shown to the user."""

    INITIAL_WEIGHTS = "initial weights"
    SAMPLES = "samples"
    LOSS = "loss"
    GRADIENTS = "gradients"
    UPDATED_WEIGHTS = "updated weights"
    RESUME_ON_LAYOUT = "resume on the layout"
    RESUME_IN_ONE_PROCESS = "resume in one process"


@dataclass(frozen=True)
class Finding:
    """How far two trials differ in one aspect."""

    name: Aspect
    difference: float
    """The largest difference, relative to the size of what is compared."""
    where: str = ""
    """Where the trials first differ, such as a parameter's name. It is empty if they agree, and for
    the loss."""
    step: int = 0
    """The step at which the trials first differ. It is 0 if they agree, and for the initial weights
    and the samples."""

    @property
    def is_same(self) -> bool:
        """Whether the difference is within the tolerance."""
        return self.difference <= TOLERANCE


def compare(reference: Trial, trial: Trial) -> list[Finding]:
    """Compares a trial that ran all of its steps with the reference."""
    return [_compare_initial_weights(reference, trial), *_compare_steps(reference, trial)]


def compare_resumed(aspect: Aspect, reference: Trial, resumed: Trial) -> Finding:
    """Compares the last step of a trial that was resumed, and sums that up in one finding."""
    findings = _compare_steps(reference, resumed)
    largest = max(finding.difference for finding in findings)
    for finding in findings:
        if not finding.is_same:
            where = f"{finding.name} of {finding.where}" if finding.where else str(finding.name)
            return Finding(aspect, largest, where, STEPS)
    return Finding(aspect, largest)


def parameters_without_gradient(trial: Trial) -> list[str]:
    """Returns the names of the trainable parameters that got no gradient in any step."""
    with_gradient = set()
    for step in trial.losses:
        with _open_tensors(trial, step) as tensors:
            with_gradient |= set(_names_of(tensors, "gradient"))
    return [name for name in trial.trainable if name not in with_gradient]


def _compare_steps(reference: Trial, trial: Trial) -> list[Finding]:
    return [
        _compare_samples(reference, trial),
        _compare_losses(reference, trial),
        _compare_gradients(reference, trial),
        _compare_updated_weights(reference, trial),
    ]


def _compare_initial_weights(reference: Trial, trial: Trial) -> Finding:
    findings = []
    with _open_tensors(reference, 0) as expected, _open_tensors(trial, 0) as actual:
        for name in _names_of(expected, "weight"):
            weight = expected.read(f"weight/{name}")
            difference = _max_abs(weight - actual.read(f"weight/{name}"))
            relative = _relative(difference, _max_abs(weight))
            findings.append(Finding(Aspect.INITIAL_WEIGHTS, relative, name))
    return _combine(Aspect.INITIAL_WEIGHTS, findings)


def _compare_samples(reference: Trial, trial: Trial) -> Finding:
    for position, digest in sorted(trial.samples.items()):
        if reference.samples.get(position) != digest:
            return Finding(Aspect.SAMPLES, math.inf, f"position {position}")
    return Finding(Aspect.SAMPLES, 0)


def _compare_losses(reference: Trial, trial: Trial) -> Finding:
    findings = []
    for step, loss in trial.losses.items():
        expected = reference.losses[step]
        both_are_nan = math.isnan(expected) and math.isnan(loss)
        relative = 0.0 if both_are_nan else _relative(abs(expected - loss), abs(expected))
        findings.append(Finding(Aspect.LOSS, relative, "", step))
    return _combine(Aspect.LOSS, findings)


def _compare_gradients(reference: Trial, trial: Trial) -> Finding:
    findings = []
    for step in trial.losses:
        with _open_tensors(reference, step) as expected, _open_tensors(trial, step) as actual:
            sizes = _gradient_sizes(expected)
            # A gradient that should be zero consists of rounding error, so its own size is no
            # scale. The scale is therefore at least 1% of the largest gradient in the model.
            min_scale = 0.01 * max(sizes.values(), default=0)
            for name in reference.trainable:
                key = f"gradient/{name}"
                if key in expected.tensors and key in actual.tensors:
                    difference = _max_abs(expected.read(key) - actual.read(key))
                    relative = _relative(difference, max(sizes[name], min_scale))
                    findings.append(Finding(Aspect.GRADIENTS, relative, name, step))
                elif key in expected.tensors or key in actual.tensors:
                    findings.append(Finding(Aspect.GRADIENTS, math.inf, name, step))
    return _combine(Aspect.GRADIENTS, findings)


def _compare_updated_weights(reference: Trial, trial: Trial) -> Finding:
    """Compares the weights after the last step, relative to how far training has moved them."""
    steps = [_open_tensors(reference, step) for step in range(1, STEPS + 1)]
    noise_levels = [_NOISE_SHARE * max(_gradient_sizes(step).values(), default=0) for step in steps]
    differences = {}
    largest_update = 0.0
    with _open_tensors(reference, 0) as initial, _open_tensors(trial, STEPS) as actual:
        for name in _names_of(initial, "weight"):
            key = f"weight/{name}"
            expected = steps[-1].read(key)
            largest_update = max(largest_update, _max_abs(expected - initial.read(key)))
            is_noise = torch.zeros_like(expected, dtype=torch.bool)
            for step, noise_level in zip(steps, noise_levels, strict=True):
                if f"gradient/{name}" in step.tensors:
                    is_noise |= step.read(f"gradient/{name}").abs() < noise_level
            differences[name] = _max_abs((expected - actual.read(key)).masked_fill(is_noise, 0))
    for step in steps:
        step.close()
    # Differences are measured against 100 times the largest change of any weight, because an
    # adaptive optimizer magnifies rounding errors.
    scale = 100 * largest_update
    findings = [
        Finding(Aspect.UPDATED_WEIGHTS, _relative(difference, scale), name, STEPS)
        for name, difference in differences.items()
    ]
    return _combine(Aspect.UPDATED_WEIGHTS, findings)


def _combine(aspect: Aspect, findings: Sequence[Finding]) -> Finding:
    """Combines findings into one. They must be sorted by step, and then in the model's order.

    The result's `difference` is the largest of all. Its `step` is the first in which a difference
    exceeds `TOLERANCE`. Its `where` is the last parameter to exceed it in that step, because the
    backward pass reaches that parameter first.
    """
    largest = max((finding.difference for finding in findings), default=0.0)
    different = [finding for finding in findings if not finding.is_same]
    if not different:
        return Finding(aspect, largest)
    in_first_step = [finding for finding in different if finding.step == different[0].step]
    return Finding(aspect, largest, in_first_step[-1].where, in_first_step[-1].step)


def _open_tensors(trial: Trial, step: int) -> Checkpoint:
    """Opens the weights and gradients that a trial has saved after a step."""
    return Checkpoint(open_store(trial.folder / "tensors"), step)


def _names_of(tensors: Checkpoint, kind: str) -> list[str]:
    """Returns the names of the parameters that have a saved "weight" or "gradient"."""
    prefix = f"{kind}/"
    return [key.removeprefix(prefix) for key in tensors.tensors if key.startswith(prefix)]


def _gradient_sizes(tensors: Checkpoint) -> dict[str, float]:
    names = _names_of(tensors, "gradient")
    return {name: _max_abs(tensors.read(f"gradient/{name}")) for name in names}


def _max_abs(tensor: Tensor) -> float:
    """Returns the largest absolute value, which is infinite if there is a NaN."""
    return tensor.abs().nan_to_num(math.inf).max().item() if tensor.numel() else 0.0


def _relative(difference: float, scale: float) -> float:
    """Returns `difference / scale`. It is 0 for no difference, and infinite if undefined."""
    if difference == 0:
        return 0.0
    ratio = difference / scale if scale else math.inf
    return math.inf if math.isnan(ratio) else ratio
