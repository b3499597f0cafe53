"""Finds the first module in which two trials diverge, and the most likely cause.

It works by elimination, in the order of a step: the initial weights, the samples, the collated
batch, each module of the forward pass, the task, the backward pass, and the optimizer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from oarlock.check.activations import ActivationTrace, ModuleEvent, TensorSummary
from oarlock.check.comparison import TOLERANCE, Aspect, Finding
from oarlock.check.trial import Trial
from oarlock.parallel.plan import ResolvedPlan
from oarlock.settings.patterns import wildcard_indices

_MODEL_INPUT = ModuleEvent("", "input", 0)
_GLOBAL_DRAW = (
    "It draws from a global random generator, so the draws depend on the layout. Remove "
    "'layout_independent: false', or name a 'context' parameter and call context.rand."
)


class Diagnosis(NamedTuple):
    """The module or the setting that is at fault, and what it most likely does wrong."""

    module: str
    cause: str


def diagnose(reference: Trial, trial: Trial, findings: list[Finding]) -> Diagnosis:
    """Explains why a trial differs from the reference. At least one finding must show that."""
    first = min((f for f in findings if not f.is_same), key=lambda finding: finding.step)
    module = first.where.rpartition(".")[0] or "the model"
    if first.name == Aspect.INITIAL_WEIGHTS:
        cause = "The constructor draws from a source that the seed does not control."
        return Diagnosis(module, cause)
    if first.name == Aspect.SAMPLES:
        cause = (
            "A sample is not a function of its position. The dataset has a random generator or "
            "other state of its own, or __getitems__ draws once for a whole micro-batch."
        )
        return Diagnosis("data.train", cause)
    if first.name in (Aspect.RESUME_ON_LAYOUT, Aspect.RESUME_IN_ONE_PROCESS):
        cause = "A checkpoint lacks some state. Keep it in a buffer, or in the task's state_dict."
        return Diagnosis("the model or the task", cause)

    diagnosis = _diagnose_from_traces(reference, trial)
    if diagnosis is not None:
        return diagnosis

    trace = reference.traces[0]
    if first.step == 1 and (first.name == Aspect.LOSS or trace.loss_counts_samples):
        return Diagnosis("task", _explain_task(trace, trial))
    if first.name == Aspect.UPDATED_WEIGHTS:
        cause = "The optimizer treats a rank's part of a tensor as if it were the whole."
    elif first.step == 1:
        cause = "A hook or a custom backward treats each micro-batch or rank by itself."
    else:
        cause = "State that forward or the task updates once a micro-batch, or once a rank."
    return Diagnosis(module, cause)


def _diagnose_from_traces(reference: Trial, trial: Trial) -> Diagnosis | None:
    """Looks for a cause in what the first step's forward passes have recorded."""
    trace = reference.traces[0]
    events = list(trace.summaries)
    norms_agree = reference.norms_see_whole_batch and trial.norms_see_whole_batch
    suspect_norms = set() if norms_agree else trace.batch_norms
    event = _first_different_event(trace, trial.traces)
    if event == _MODEL_INPUT:
        cause = (
            "It draws at random or mixes samples, as mixup does, and gets one micro-batch at a "
            "time. Do that for each sample, in the dataset's __getitem__."
        )
        return Diagnosis("data.collate", cause)
    if event is not None:
        module = _module_running_before(event, events)
        if module in suspect_norms:
            return _diagnose_batch_norm(module)
        return _diagnose_forward(event, trace, trial)

    # No difference was seen, but activations that could not be compared may hide one. So look for
    # the causes that the reference's trace shows by itself.
    drawing_module = _first_drawing_module(events, trace)
    if drawing_module is not None:
        return Diagnosis(drawing_module, _GLOBAL_DRAW)
    if trace.task_draws:
        return Diagnosis("task", _GLOBAL_DRAW)
    if suspect_norms:
        return _diagnose_batch_norm(min(suspect_norms))
    return None


def _first_different_event(
    reference: ActivationTrace, traces: list[ActivationTrace]
) -> ModuleEvent | None:
    """Returns the first event at which some sample's tensor differs from the reference's."""
    for event, expected_by_position in reference.summaries.items():
        if not event.path and event != _MODEL_INPUT:
            # This is a call of the top-level model. A pipeline makes one for each stage, and
            # only the last has the reference's output.
            continue
        for position, expected in expected_by_position.items():
            by_tensor_rank: dict[int, list[TensorSummary]] = {}
            for trace in traces:
                summary = trace.summaries.get(event, {}).get(position)
                if summary is not None:
                    by_tensor_rank.setdefault(trace.coordinates["tensor"], []).append(summary)
            if by_tensor_rank and _differs(expected, by_tensor_rank):
                return event
    return None


def _differs(expected: TensorSummary, by_tensor_rank: dict[int, list[TensorSummary]]) -> bool:
    """Returns whether a sample's tensor on the layout differs from that in the reference.

    `by_tensor_rank` has the summaries from all ranks, grouped by their index on the tensor axis.
    Either each index holds the full tensor, or each holds one slice of it, and the numbers of
    elements tell which. If neither matches the size of `expected`, as when the padding differs, the
    tensors cannot be compared and count as the same.
    """
    per_rank = [_add_summaries(parts) for parts in by_tensor_rank.values()]
    for wholes in (per_rank, [_add_summaries(per_rank)]):
        if all(whole.numel == expected.numel for whole in wholes):
            return not all(
                math.isclose(whole.sum_of_squares, expected.sum_of_squares, rel_tol=TOLERANCE)
                for whole in wholes
            )
    return False


def _add_summaries(parts: Sequence[TensorSummary]) -> TensorSummary:
    numel = sum(part.numel for part in parts)
    return TensorSummary(numel, sum(part.sum_of_squares for part in parts))


def _module_running_before(event: ModuleEvent, events: list[ModuleEvent]) -> str:
    """Returns the path of the innermost module that was running just before the event."""
    call_stack: list[str] = []
    for earlier in events[: events.index(event)]:
        if earlier.side == "input":
            call_stack.append(earlier.path)
        elif call_stack:
            call_stack.pop()
    path = call_stack[-1] if call_stack else ""
    return path or "the model"


def _first_drawing_module(events: list[ModuleEvent], trace: ActivationTrace) -> str | None:
    """Returns the first module that drew from a global generator before one of these events."""
    for event in events:
        if event in trace.draws:
            return _module_running_before(event, events)
    return None


def _uses_axis(trial: Trial, axis: str) -> bool:
    return any(trace.coordinates[axis] for trace in trial.traces)


def _diagnose_forward(event: ModuleEvent, trace: ActivationTrace, trial: Trial) -> Diagnosis:
    """Explains why the forward pass first differs at this event of the reference's trace."""
    events = list(trace.summaries)
    index = events.index(event)
    drawing_module = _first_drawing_module(events[: index + 1], trace)
    if drawing_module is not None:
        return Diagnosis(drawing_module, _GLOBAL_DRAW)
    module = _module_running_before(event, events)
    open_columns = _open_column_layers(events[:index], trial.plan)
    if open_columns and _uses_axis(trial, "tensor"):
        if module in trace.attention_layers:
            # `Attention` is given heads that its parent module has made, so blame the parent.
            module = module.rpartition(".")[0]
        return Diagnosis(module, _explain_columns(open_columns, events[index:], trace, trial.plan))
    if trial.plan.sequence_parallel and _uses_axis(trial, "tensor"):
        cause = (
            "Under plan.sequence_parallel, a block has only part of the sequence except from its "
            "columns to its rows. It must not mix tokens, or use their positions, anywhere else."
        )
    elif _uses_axis(trial, "context"):
        cause = (
            "It mixes tokens or uses their positions, and a rank has only some. Use "
            "oarlock.nn.Attention and oarlock.nn.Positions, and check plan.sequence_fields."
        )
    else:
        cause = (
            "It mixes the samples of a micro-batch, depends on their padding, has dropout on a "
            "tensor whose first dimension is not the batch, or keeps state from one call to the "
            "next."
        )
    return Diagnosis(module, cause)


def _open_column_layers(events: list[ModuleEvent], plan: ResolvedPlan) -> list[str]:
    """Returns the column-parallel layers that have run since the last row-parallel one."""
    open_columns: list[str] = []
    for event in events:
        if event.side != "output":
            continue
        if event.path in plan.columns:
            open_columns.append(event.path)
        elif event.path in plan.rows:
            open_columns.clear()
    return open_columns


def _explain_columns(
    open_columns: list[str], later: list[ModuleEvent], trace: ActivationTrace, plan: ResolvedPlan
) -> str:
    """Explains a difference seen after a column-parallel layer, before a row-parallel one."""
    columns = open_columns[0]
    rows = next((event.path for event in later if event.path in plan.rows), None)
    width_out = trace.linear_shapes[columns].out_features
    width_in = trace.linear_shapes[rows].in_features if rows else 0
    # If a single column-parallel layer has more outputs than the row-parallel layer has inputs, it
    # probably fuses several projections, such as query, key and value.
    if len(open_columns) == 1 and columns not in plan.parts and width_out > width_in > 0:
        parts = width_out // width_in if width_out % width_in == 0 else "[proportions]"
        return (
            f"{columns} is a fused projection that is split as plain columns, so a rank does not "
            "get its share of each part. Add:\n"
            f"plan:\n  parts: {{{wildcard_indices(columns)}: {parts}}}\n"
            "If its rows go head by head, it needs no parts: look for a fixed head count instead."
        )
    return (
        f"A rank has only part of the features of {columns}. Most likely attention reshapes them "
        "by a fixed head count, which makes the heads smaller. Write "
        "x.unflatten(-1, (-1, head_size)). A norm or softmax over those features is wrong too."
    )


def _diagnose_batch_norm(path: str) -> Diagnosis:
    cause = "Batch norm takes its statistics from each pass. Remove 'layout_independent: false'."
    return Diagnosis(path, cause)


def _explain_task(trace: ActivationTrace, trial: Trial) -> str:
    """Explains a loss or gradients that differ although the model's outputs do not."""
    coupled = "compares samples with each other, and should say how many in its 'coupled'."
    if trace.loss_counts_samples:
        cause = (
            "It returns a plain mean, which is then weighted by samples. If that is a mean over a "
            "varying number of tokens, or with class weights, return oarlock.Mean(total, count). "
            f"Or else it {coupled}"
        )
    else:
        cause = f"Its total is not a sum over the things that it counts, or it {coupled}"
    if not _uses_axis(trial, "context"):
        return cause
    return (
        "Under mesh.context it has only some of each sequence's tokens, in two runs. It must not "
        "shift or pool them, or draw by their number: shift the labels in the dataset. Or else: "
        f"{cause}"
    )
