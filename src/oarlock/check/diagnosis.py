"""Finds the first module in which two trials diverge, and the most likely cause.

It works by elimination, in the order of a step: the initial weights, the samples, the collated
batch, each module of the forward pass, the task, the backward pass, and the optimizer.
"""

import math
from typing import NamedTuple

from oarlock.check.activations import ActivationTrace, ModuleEvent, TensorSummary
from oarlock.check.comparison import TOLERANCE, Aspect, Finding
from oarlock.check.trial import Trial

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
        return Diagnosis("task", _explain_task(trace))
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
        return _diagnose_forward(event, trace)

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
            for trace in traces:
                summary = trace.summaries.get(event, {}).get(position)
                if summary is not None and _differs(expected, summary):
                    return event
    return None


def _differs(expected: TensorSummary, found: TensorSummary) -> bool:
    """Compares a sample's tensors. If they are padded differently, they count as the same."""
    is_close = math.isclose(found.sum_of_squares, expected.sum_of_squares, rel_tol=TOLERANCE)
    return found.numel == expected.numel and not is_close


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


def _diagnose_forward(event: ModuleEvent, trace: ActivationTrace) -> Diagnosis:
    """Explains why the forward pass first differs at this event of the reference's trace."""
    events = list(trace.summaries)
    index = events.index(event)
    drawing_module = _first_drawing_module(events[: index + 1], trace)
    if drawing_module is not None:
        return Diagnosis(drawing_module, _GLOBAL_DRAW)
    cause = (
        "It mixes the samples of a micro-batch, depends on their padding, has dropout on a tensor "
        "whose first dimension is not the batch, or keeps state from one call to the next."
    )
    return Diagnosis(_module_running_before(event, events), cause)


def _diagnose_batch_norm(path: str) -> Diagnosis:
    cause = "Batch norm takes its statistics from each pass. Remove 'layout_independent: false'."
    return Diagnosis(path, cause)


def _explain_task(trace: ActivationTrace) -> str:
    """Explains a loss or gradients that differ although the model's outputs do not."""
    coupled = "compares samples with each other, and should say how many in its 'coupled'."
    if trace.loss_counts_samples:
        return (
            "It returns a plain mean, which is then weighted by samples. If that is a mean over a "
            "varying number of tokens, or with class weights, return oarlock.Mean(total, count). "
            f"Or else it {coupled}"
        )
    return f"Its total is not a sum over the things that it counts, or it {coupled}"
