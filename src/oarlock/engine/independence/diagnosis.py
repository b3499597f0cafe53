"""Finds the module or the part of the task that makes two cuts of a batch differ, and says why.

Both cuts are run forward once more. The sum of the squares of a module's output over all passes is
the same for any cut, whatever the order of its dimensions, unless something before it has differed.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.engine.batch_runner import Batch
from oarlock.engine.independence.comparison import Aspect, Differences, Tolerance
from oarlock.engine.independence.rehearsal import Rehearsal
from oarlock.random.seeds import generator_fingerprint

# A difference counts as the first one if it has at least this share of the largest one's size.
_SHARE_OF_LARGEST = 0.02

_UNKEYED = (
    "draws from a global random generator in a way that Oarlock cannot key. Call PyTorch's random "
    "functions as torch.NAME from Python, or name a 'context' parameter and call context.rand"
)
_UNEVEN_DRAW = (
    "makes a random draw that has no fixed number of rows for each sample. Draw before the rows "
    "are selected, sorted or packed"
)
_MIXES = (
    "depends on which samples share a pass, on how many do, or on earlier passes. It may mix "
    "samples, keep state, or draw from a generator of its own"
)
_MIXES_IN_MODEL = (
    "If it compares samples for the loss, have forward return a row for each sample, and compare "
    "them in the task"
)
_OR_COUPLE = (
    ", or give the task the attribute coupled = 'all', which gathers the outputs of the whole batch"
)
_NOT_A_MEAN = (
    f"is not a mean over the samples. Return oarlock.Mean(total, count) for it{_OR_COUPLE}"
)


class Diagnosis(NamedTuple):
    """The module or the part of the run that is at fault, and a sentence on what it does."""

    module: str
    cause: str


class _Event(NamedTuple):
    """What is known about the inputs or the outputs of one module, over all passes.

    Attributes:
        running: The path of the innermost module that was running just before.
        elements: The number of elements in their first floating-point tensor.
        squares: The sum of the squares of those elements.
        has_drawn: Whether a global generator has advanced since the event before.
    """

    running: str
    elements: int = 0
    squares: float = 0.0
    has_drawn: bool = False


Events = dict[tuple[str, bool], _Event]
"""The events in the order in which they first occur, by module path and side. True is output."""


def first_differing_module(
    rehearsal: Rehearsal, first: Batch, second: Batch, tolerance: Tolerance
) -> Diagnosis | None:
    """Returns the first module whose result depends on the cut, or None if there is none."""
    events = _record(rehearsal, first)
    uneven_draws = _modules_with_unknown_draws(rehearsal)
    other_events = _record(rehearsal, second, "second cut")
    sizes = {}
    for key, event in events.items():
        other = other_events.get(key)
        if other is not None and other.elements == event.elements and event.squares:
            sizes[key] = abs(other.squares - event.squares) / event.squares
    threshold = max(tolerance.tensors / 10, _SHARE_OF_LARGEST * max(sizes.values(), default=0))
    differing = [key for key, size in sizes.items() if size > threshold]
    if not differing:
        return None
    key = differing[0]
    if key == ("", False):
        cause = "data.collate makes batches that depend on which samples it is given together"
        return Diagnosis("data.collate", cause)

    before = list(events.values())[: list(events).index(key) + 1]
    drawing = next((event.running for event in before if event.has_drawn), None)
    path = events[key].running if drawing is None else drawing
    module = path or "the model"
    if drawing is not None:
        return Diagnosis(module, f"{module} {_UNKEYED}")
    if path in uneven_draws:
        return Diagnosis(module, f"{module} {_UNEVEN_DRAW}")
    return Diagnosis(module, f"{module} {_MIXES}. {_MIXES_IN_MODEL}")


def blame_results(differences: Differences, model_has_loss: bool) -> Diagnosis:
    """Explains differences that the outputs of the model's modules do not show."""
    aspects = {aspect.kind: aspect for aspect in reversed(differences)}
    if "loss" in aspects and model_has_loss:
        cause = f"the loss that the model computes is not a mean over samples. {_MIXES_IN_MODEL}"
        return Diagnosis("the model", cause)
    if "loss" in aspects:
        return Diagnosis("task", f"the task's loss {_NOT_A_MEAN}")
    if "tensor" in aspects:
        name = aspects["tensor"].name
        cause = (
            f"a forward pass changes {name} in a way that depends on which samples it has. Change "
            "it in the task, or in the body of the loop"
        )
        return Diagnosis(name.rpartition(".")[0] or "the model", cause)
    if "gradient" in aspects:
        name = differences[Aspect("gradient")].where
        cause = (
            f"the gradient of {name} depends on which samples share a pass. Look for a hook, a "
            "custom backward or scale_grad_by_freq, or for a loss that is not a mean over samples"
        )
        return Diagnosis(name.rpartition(".")[0] or "the model", cause)
    if "output" in aspects:
        return Diagnosis("the model", f"the model {_MIXES}")
    return Diagnosis("task", f"the task's metric '{aspects['metric'].name}' {_NOT_A_MEAN}")


def blame_failure(task_error: Exception | None) -> Diagnosis:
    """Explains why no second cut could be run. Without a `task_error`, it is the model's fault."""
    if task_error is None:
        cause = (
            "the model fails on a pass of any other size, so it could not take the whole batch. "
            "Take the number of samples from the input"
        )
        return Diagnosis("the model", cause)
    cause = (
        f"the task fails on passes of any other size, with {task_error}. If it compares samples, "
        "give it the attribute coupled = 'all'"
    )
    return Diagnosis("task", cause)


def without_coupling(found: Diagnosis) -> Diagnosis:
    """Takes back the advice to gather the outputs, once that has been tried."""
    return found._replace(cause=found.cause.replace(_OR_COUPLE, ""))


def describe(differences: Differences) -> str:
    """Says what differs most clearly, and by how much, as in "the loss differs by 12%"."""
    order = ("loss", "gradient", "output", "tensor", "metric")
    aspect = min(differences, key=lambda aspect: order.index(aspect.kind))
    size, where = differences[aspect]
    what = {"gradient": f"the gradient of {where}", "loss": "the loss", "output": "the output"}
    amount = f" by {100 * size:.3g}%" if size < float("inf") else ""
    return f"{what.get(aspect.kind, aspect.name)} differs{amount}"


def _modules_with_unknown_draws(rehearsal: Rehearsal) -> set[str]:
    scope = rehearsal.runner.model.scope
    own = {scope.paths[site] for site, _ in scope.unknown_draws}
    return set().union(*rehearsal.runner.mesh.all_gather_object(own))


def _record(rehearsal: Rehearsal, batch: Batch, *variant: object) -> Events:
    """Runs a batch forward, and returns the events of all ranks."""
    own: Events = {}
    with _recording(rehearsal.runner.model.module, rehearsal.runner.mesh.device, own):
        rehearsal.run(batch._replace(loss_scale=None), *variant)
    events: Events = {}
    plain: list[Any] = [(key, *event) for key, event in own.items()]
    for items in rehearsal.runner.mesh.all_gather_object(plain):
        for key, *event in items:
            _add_event(events, key, _Event(*event))
    return events


def _add_event(events: Events, key: tuple[str, bool], event: _Event) -> None:
    known = events.get(key, _Event(event.running))
    events[key] = _Event(
        known.running,
        known.elements + event.elements,
        known.squares + event.squares,
        known.has_drawn or event.has_drawn,
    )


@contextlib.contextmanager
def _recording(model: nn.Module, device: torch.device, events: Events) -> Iterator[None]:
    running: list[str] = []
    fingerprint = 0

    def record(path: str, is_output: bool, value: object) -> None:
        nonlocal fingerprint
        previous = fingerprint
        fingerprint = generator_fingerprint(device)
        event = _Event(
            running[-1] if running else "", has_drawn=bool(running) and previous != fingerprint
        )
        tensors = (leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, Tensor))
        tensor = next((x for x in tensors if x.is_floating_point() and x.ndim), None)
        if tensor is not None and tensor.layout == torch.strided and not tensor.is_nested:
            values = compat.local_tensor(tensor).detach().double().nan_to_num(0, 0, 0)
            squares = float(values.clamp(-1e6, 1e6).square().sum())  # A mask has huge entries.
            event = event._replace(elements=values.numel(), squares=squares)
        _add_event(events, (path, is_output), event)

    def before(path: str, _: nn.Module, args: object, kwargs: object) -> None:
        record(path, False, (args, kwargs))
        running.append(path)

    def after(path: str, _: nn.Module, __: object, output: object) -> None:
        record(path, True, output)
        running.pop()

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hook = functools.partial(before, path)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(functools.partial(after, path)))
        yield
