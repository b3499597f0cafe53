"""Compares the trials, one thing at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from oarlock.check.trial import STEPS, Trial
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.storage import open_store

# A model that computes parts of itself in fp32 differs by about 1e-7. A fault differs by far more.
TOLERANCE = 1e-5
# Adam turns a gradient that is only rounding into a whole step, so such weights are not compared.
_SIGNIFICANT = 1e-5


@dataclass(frozen=True)
class Finding:
    name: str
    difference: float
    """The largest, relative to the size of what is compared."""
    where: str = ""
    step: int = 0

    @property
    def is_same(self) -> bool:
        return self.difference <= TOLERANCE


def _tensors(trial: Trial, step: int) -> Checkpoint:
    return Checkpoint(open_store(trial.folder / "tensors"), step)


def _names(tensors: Checkpoint, kind: str) -> list[str]:
    return [key.removeprefix(f"{kind}/") for key in tensors.tensors if key.startswith(f"{kind}/")]


def _largest(tensor: Tensor) -> float:
    return tensor.abs().nan_to_num(math.inf).max().item() if tensor.numel() else 0.0


def _relative(difference: float, scale: float) -> float:
    ratio = difference / scale if scale else math.inf
    return 0.0 if difference == 0 else math.inf if math.isnan(ratio) else ratio


def _worst(name: str, findings: Iterable[Finding]) -> Finding:
    """The first step that differs, and in it the last in the model, which is first backwards."""
    found = list(findings)
    largest = max((finding.difference for finding in found), default=0.0)
    bad = [finding for finding in found if not finding.is_same]
    first = [finding for finding in bad if finding.step == bad[0].step][-1] if bad else None
    return Finding(name, largest, first.where, first.step) if first else Finding(name, largest)


def initial_weights(one: Trial, other: Trial) -> Finding:
    def findings() -> Iterable[Finding]:
        for name in _names(ours, "weight"):
            a = ours.read(f"weight/{name}")
            b = theirs.read(f"weight/{name}")
            yield Finding("", _relative(_largest(a - b), _largest(a)), name)

    with _tensors(one, 0) as ours, _tensors(other, 0) as theirs:
        return _worst("initial weights", findings())


def samples(one: Trial, other: Trial) -> Finding:
    wrong = [n for n, digest in sorted(other.samples.items()) if one.samples.get(n) != digest]
    return Finding("samples", math.inf, f"position {wrong[0]}") if wrong else Finding("samples", 0)


def losses(one: Trial, other: Trial) -> Finding:
    def difference(a: float, b: float) -> float:
        return 0.0 if math.isnan(a) and math.isnan(b) else _relative(abs(a - b), abs(a))

    steps = other.losses.items()
    return _worst("loss", (Finding("", difference(one.losses[n], b), "", n) for n, b in steps))


def _gradient_sizes(tensors: Checkpoint) -> dict[str, float]:
    return {
        name: _largest(tensors.read(f"gradient/{name}")) for name in _names(tensors, "gradient")
    }


def gradients(one: Trial, other: Trial) -> Finding:
    found = []
    for step in other.losses:
        with _tensors(one, step) as ours, _tensors(other, step) as theirs:
            sizes = _gradient_sizes(ours)
            # A gradient that should be zero is all rounding, and is measured against the others.
            floor = 0.01 * max(sizes.values(), default=0)
            for name in one.trainable:
                key = f"gradient/{name}"
                if key in ours.tensors and key in theirs.tensors:
                    difference = _largest(ours.read(key) - theirs.read(key))
                    found.append(
                        Finding("", _relative(difference, max(sizes[name], floor)), name, step)
                    )
                elif key in ours.tensors or key in theirs.tensors:
                    found.append(Finding("", math.inf, name, step))
    return _worst("gradients", found)


def updated_weights(one: Trial, other: Trial) -> Finding:
    steps = [_tensors(one, step) for step in range(1, STEPS + 1)]
    floors = [_SIGNIFICANT * max(_gradient_sizes(step).values(), default=0) for step in steps]
    differences = {}
    moved = 0.0
    with _tensors(one, 0) as start, _tensors(other, STEPS) as theirs:
        for name in _names(start, "weight"):
            ours = steps[-1].read(f"weight/{name}")
            moved = max(moved, _largest(ours - start.read(f"weight/{name}")))
            is_noise = torch.zeros_like(ours, dtype=torch.bool)
            for step, floor in zip(steps, floors, strict=True):
                if f"gradient/{name}" in step.tensors:
                    is_noise |= step.read(f"gradient/{name}").abs() < floor
            difference = ours - theirs.read(f"weight/{name}")
            differences[name] = _largest(difference.masked_fill(is_noise, 0))
    for step in steps:
        step.close()
    # Against a hundred updates, because an adaptive optimizer magnifies what rounding there is.
    found = [Finding("", _relative(d, 100 * moved), name, STEPS) for name, d in differences.items()]
    return _worst("updated weights", found)


def compare(one: Trial, other: Trial) -> list[Finding]:
    return [
        each(one, other) for each in (initial_weights, samples, losses, gradients, updated_weights)
    ]


def resumed(name: str, one: Trial, other: Trial) -> Finding:
    found = [each(one, other) for each in (samples, losses, gradients, updated_weights)]
    first = next((finding for finding in found if not finding.is_same), None)
    where = f"{first.name}{first.where and ' of '}{first.where}" if first else ""
    return Finding(name, max(finding.difference for finding in found), where, STEPS if first else 0)


def without_gradient(trial: Trial) -> list[str]:
    used = set()
    for step in trial.losses:
        with _tensors(trial, step) as tensors:
            used |= set(_names(tensors, "gradient"))
    return [name for name in trial.trainable if name not in used]
