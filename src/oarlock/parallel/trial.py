"""Tries a layout on a copy of the model that has no memory, before the real one is split."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from oarlock.distributed.collectives import GroupInfo
from oarlock.errors import InputError, LayoutMismatch, OarlockError, first_line, join_names
from oarlock.parallel import expert_parallel, sequence_parallel, tensor_parallel
from oarlock.parallel.meta import SubprocessFailure, run_in_subprocess
from oarlock.parallel.pipeline.tracing import ChainTrace, trace_chain
from oarlock.parallel.plan import ResolvedPlan
from oarlock.random.activation_sharding import ActivationSharding

# For a device: `forward`'s arguments, its keywords, and both by name.
Arguments = Callable[[torch.device], contextlib.AbstractContextManager[tuple[Any, Any, Any]]]

_META = torch.device("meta")
_HOST = torch.device("cpu")
_MOST_DEGREES_TRIED = 64


def _twin(model: nn.Module, device: torch.device) -> nn.Module:
    """On the host it shares the parameters, and has buffers of its own."""
    memo: dict[int, Any] = {id(p): p for p in model.parameters()}
    if device == _META:
        memo = {
            id(p): nn.Parameter(p.detach().to(_META), p.requires_grad) for p in model.parameters()
        }
        memo |= {id(buffer): buffer.to(_META) for buffer in model.buffers()}
    # A computed attribute, such as the weight under the older weight_norm, refuses to be copied.
    computed = [t for m in model.modules() for t in vars(m).values() if isinstance(t, torch.Tensor)]
    memo |= {id(t): t.detach().to(device) for t in computed if not t.is_leaf}
    return copy.deepcopy(model, memo)


def try_meta_copy(model: nn.Module) -> nn.Module | None:
    try:
        return _twin(model, _META)
    except Exception:  # It cannot be copied.
        return None


@contextlib.contextmanager
def _running(arguments: Arguments, device: torch.device) -> Iterator[tuple[Any, Any, Any]]:
    with arguments(device) as given, device, torch.no_grad():
        yield given


def trace_chains(
    model: nn.Module, plan: ResolvedPlan, arguments: Arguments
) -> dict[bool, ChainTrace]:
    def trace(device: torch.device) -> dict[bool, ChainTrace]:
        chains = {}
        for training in (True, False):
            twin = _twin(model, device).train(training)
            with _running(arguments, device) as given:
                chains[training] = trace_chain(twin, plan.chain, *given)
        return chains

    try:
        return run_in_subprocess(functools.partial(trace, _META))
    except SubprocessFailure as error:
        if any(parameter.is_meta for parameter in model.parameters()):
            raise InputError(
                "mesh.pipeline: with meta_device, forward has to run once on the meta device, "
                f"and it cannot: {error}"
            ) from error
    return trace(_HOST)


def try_tensor_degree(
    model: nn.Module, plan: ResolvedPlan, degree: int, arguments: Arguments
) -> ResolvedPlan:
    """Refuses a degree that fails. Returns the plan, with what the trial has shown."""
    return run_in_subprocess(functools.partial(_tried, model, plan, degree, arguments))


def _tried(model: nn.Module, plan: ResolvedPlan, degree: int, arguments: Arguments) -> ResolvedPlan:
    inside: set[str] = set()

    def problem(plan: ResolvedPlan, degree: int) -> str | None:
        found = tensor_parallel.why_indivisible(model, plan, degree)
        return found or (_simulate(model, plan, degree, arguments, inside) if can_try else None)

    try:
        can_try = _simulate(model, plan, 1, arguments, set()) is None
    except OarlockError:
        raise
    except Exception:  # It cannot be copied.
        can_try = False
    ways = [plan]
    if can_try and plan.sequence_parallel:
        ways.insert(
            0,
            replace(plan, joined_at=tuple(sequence_parallel.modules_needing_whole_sequence(plan))),
        )
    cause = None
    for way in ways:
        if (found := problem(way, degree)) is None:
            return replace(way, within_columns=frozenset(inside), was_tried=can_try)
        cause = cause or found
    degrees = range(2, max(_MOST_DEGREES_TRIED, degree) + 1)
    working = [n for n in degrees if any(problem(way, n) is None for way in ways)]
    if working or tensor_parallel.why_indivisible(model, plan, degree):
        raise InputError(
            f"mesh.tensor={degree} does not fit the model: {cause}.\n"
            f"Use one of these degrees: {join_names([1, *working], 12)}."
        )
    if plan.sequence_parallel and problem(replace(plan, sequence_parallel=False), degree) is None:
        raise LayoutMismatch(
            f"plan.sequence_parallel does not fit the model: {cause}.\n"
            "A block's input has only part of the sequence, and the output of its columns has all "
            "of it. Take the length from the latter, or give attention a module of its own."
        )
    raise LayoutMismatch(
        f"mesh.tensor={degree} does not fit the model, and no other degree does: {cause}.\n"
        "A rank has only some of the heads, so attention must not reshape by a fixed head count or "
        "width. Write x.unflatten(-1, (-1, head_size)), and x.flatten(2) afterwards. "
        "A fused projection needs an entry in plan.parts, and must be split by proportions.",
        str(cause).removeprefix("in ").partition(",")[0],
    )


def _simulate(
    model: nn.Module, plan: ResolvedPlan, degree: int, arguments: Arguments, inside: set[str]
) -> str | None:
    twin = _twin(model, _META)
    places = ActivationSharding((0, degree))
    team = GroupInfo(degree)
    if degree > 1:
        tensor_parallel.apply_tensor_parallel(
            twin, plan, team, places, lambda mine, shape, dim: mine
        )
        if plan.sequence_parallel:
            sequence_parallel.apply_sequence_parallel(twin, plan, team, places)
        expert_parallel.set_tensor_group(twin, team, places)
    running: list[str] = []
    opened = ""

    def entering(path: str) -> None:
        nonlocal opened
        running.append(path)
        opened = path if path in plan.columns else opened
        if places.column_output_ndim and path in plan.chain:
            inside.add(path)

    def leaving(*_: Any) -> None:
        running.pop()

    for path, module in twin.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: entering(path))
        module.register_forward_hook(leaving)
    places.reset(splits_sequences=True)
    try:
        with _running(arguments, _META) as (args, kwargs, _):
            twin(*args, **kwargs)
    except Exception as error:
        place = (running[-1] if running else "") or "forward"
        return f"in {place}, {first_line(error)}"
    if places.column_output_ndim:
        raise InputError(
            f"plan.columns: the output of {opened} is split, and never reaches a module in "
            "plan.rows. An output layer belongs under plan.vocabulary."
        )
    return None
