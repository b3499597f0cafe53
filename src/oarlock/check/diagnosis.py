"""Finds where two trials first part, and what is most likely to have caused it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.check.activations import Event, Sketch, Testimony
from oarlock.check.comparison import TOLERANCE, Finding
from oarlock.check.trial import Trial
from oarlock.settings.patterns import wildcard_indices

_MODEL_INPUT = Event("", "input", 0)
_RANDOM = (
    "It draws from a global random generator, so the draws depend on the layout. Use F.dropout on "
    "tensors that have the batch first, or name a 'context' parameter and call context.rand."
)


class Diagnosis(NamedTuple):
    module: str
    cause: str


def _differs(whole: Sketch, parts: dict[int, list[Sketch]]) -> bool:
    """Each tensor rank has either the whole, or a part. Padding may make them incomparable."""

    def total(sketches: Sequence[Sketch]) -> Sketch:
        return Sketch(sum(s.size for s in sketches), sum(s.squares for s in sketches))

    each = [total(sketches) for sketches in parts.values()]
    for candidates in (each, [total(each)]):
        if all(candidate.size == whole.size for candidate in candidates):
            return not all(
                math.isclose(c.squares, whole.squares, rel_tol=TOLERANCE) for c in candidates
            )
    return False


def _first_difference(one: Testimony, others: list[Testimony]) -> Event | None:
    for event, wholes in one.sketches.items():
        for position, whole in wholes.items() if event.path or event == _MODEL_INPUT else ():
            parts: dict[int, list[Sketch]] = {}
            for other in others:
                if sketch := other.sketches.get(event, {}).get(position):
                    parts.setdefault(other.place["tensor"], []).append(sketch)
            if parts and _differs(whole, parts):
                return event
    return None


def diagnose(one: Trial, other: Trial, findings: list[Finding]) -> Diagnosis:
    first = min((f for f in findings if not f.is_same), key=lambda finding: finding.step)
    owner = first.where.rpartition(".")[0] or "the model"
    witness = one.testimonies[0]
    if first.name == "initial weights":
        return Diagnosis(
            owner, "The constructor draws from a source that the seed does not control."
        )
    if first.name == "samples":
        cause = (
            "A sample is not a function of its position. The dataset has a random generator or "
            "other state of its own, or __getitems__ draws once for a whole micro-batch."
        )
        return Diagnosis("data.train", cause)
    if first.name.startswith("resume"):
        cause = "A checkpoint lacks some state. Keep it in a buffer, or in the task's state_dict."
        return Diagnosis("the model or the task", cause)
    event = _first_difference(witness, other.testimonies)
    if event == _MODEL_INPUT:
        cause = (
            "It draws at random or mixes samples, as mixup does, and gets one micro-batch at a "
            "time. Do that for each sample, in the dataset's __getitem__."
        )
        return Diagnosis("data.collate", cause)
    is_alike = one.norms_whole_batch and other.norms_whole_batch
    norms = set() if is_alike else witness.batch_norms
    if event and (place := _place_before(event, list(witness.sketches))) in norms:
        return _of_batch_norm(place, other)
    if event:
        return _of_forward(event, witness, other)
    if drawing := next((e for e in witness.sketches if e in witness.draws), None):
        return Diagnosis(_place_before(drawing, list(witness.sketches)), _RANDOM)
    if witness.task_draws:
        return Diagnosis("task", _RANDOM)
    if norms:
        return _of_batch_norm(min(norms), other)
    if first.step == 1 and (first.name == "loss" or witness.counts_samples):
        return Diagnosis("task", _of_task(witness, other))
    if first.name == "updated weights":
        return Diagnosis(
            owner, "The optimizer treats a rank's part of a tensor as if it were the whole."
        )
    if first.step == 1:
        return Diagnosis(
            owner, "A hook or a custom backward treats each micro-batch or rank by itself."
        )
    return Diagnosis(
        owner, "State that forward or the task updates once a micro-batch, or once a rank."
    )


def _of_task(witness: Testimony, other: Trial) -> str:
    split = (
        "Under mesh.context it has only some of each sequence's tokens, in two runs. It must not "
        "shift or pool them, or draw by their number: shift the labels in the dataset. Or else: "
    )
    return split * any(t.place["context"] for t in other.testimonies) + _of_totals(witness)


def _of_totals(witness: Testimony) -> str:
    coupled = "compares samples with each other, and should say how many in its 'coupled'."
    if witness.counts_samples:
        return (
            "It returns a plain mean, which is then weighted by samples. If that is a mean over a "
            "varying number of tokens, or with class weights, return oarlock.Mean(total, count). "
            f"Or else it {coupled}"
        )
    return f"Its total is not a sum over the things that it counts, or it {coupled}"


def _of_batch_norm(path: str, other: Trial) -> Diagnosis:
    advice = "Set sync_batch_norm=true and make one pass a step, or use GroupNorm or LayerNorm."
    if other.norms_whole_batch:
        advice = (
            "This layout makes one pass a step, but is compared with several. To check one that "
            "keeps the result, add sync_batch_norm=true --nproc 2."
        )
    return Diagnosis(path, f"Batch norm takes its statistics from each pass. {advice}")


def _place_before(event: Event, order: list[Event]) -> str:
    """The module whose own code ran just before the event."""
    running: list[str] = []
    for earlier in order[: order.index(event)]:
        if earlier.side == "input":
            running.append(earlier.path)
        elif running:
            running.pop()
    return (running[-1] if running else "") or "the model"


def _of_forward(event: Event, witness: Testimony, other: Trial) -> Diagnosis:
    order = list(witness.sketches)
    plan = other.plan
    place = _place_before(event, order)
    so_far = order[: order.index(event) + 1]
    if drawing := next((earlier for earlier in so_far if earlier in witness.draws), None):
        return Diagnosis(_place_before(drawing, order), _RANDOM)
    opened: list[str] = []
    for path, side, _ in so_far[:-1]:
        if side == "output" and path in plan.columns + plan.rows:
            opened = [*opened, path] if path in plan.columns else []
    if opened and any(testimony.place["tensor"] for testimony in other.testimonies):
        # Oarlock's own layer is given heads that its caller has made.
        place = place.rpartition(".")[0] if place in witness.own_layers else place
        return Diagnosis(place, _of_columns(opened, order[len(so_far) - 1 :], witness, other))
    if plan.sequence_parallel and any(testimony.place["tensor"] for testimony in other.testimonies):
        cause = (
            "Under plan.sequence_parallel, a block has only part of the sequence except from its "
            "columns to its rows. It must not mix tokens, or use their positions, anywhere else."
        )
        return Diagnosis(place, cause)
    if any(testimony.place["context"] for testimony in other.testimonies):
        cause = (
            "It mixes tokens or uses their positions, and a rank has only some. Use "
            "oarlock.nn.Attention and oarlock.nn.Positions, and check plan.sequence_fields."
        )
        return Diagnosis(place, cause)
    cause = (
        "It mixes the samples of a micro-batch, depends on their padding, has dropout on a tensor "
        "whose first dimension is not the batch, or keeps state from one call to the next."
    )
    return Diagnosis(place, cause)


def _of_columns(opened: list[str], later: list[Event], witness: Testimony, other: Trial) -> str:
    rows = next((event.path for event in later if event.path in other.plan.rows), None)
    given = witness.widths[opened[0]][1]
    taken = witness.widths[rows][0] if rows else 0
    if len(opened) == 1 and opened[0] not in other.plan.parts and given > taken > 0:
        parts = given // taken if given % taken == 0 else "[proportions]"
        return (
            f"{opened[0]} is a fused projection that is split as plain columns, so a rank does not "
            "get its share of each part. Add:\n"
            f"plan:\n  parts: {{{wildcard_indices(opened[0])}: {parts}}}\n"
            "If its rows go head by head, it needs no parts: look for a fixed head count instead."
        )
    return (
        f"A rank has only part of the features of {opened[0]}. Most likely attention reshapes them "
        "by a fixed head count, which makes the heads smaller. Write "
        "x.unflatten(-1, (-1, head_size)). A norm or softmax over those features is wrong too."
    )
