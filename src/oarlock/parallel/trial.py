"""Tries a layout on a copy of the model, before the real one is split.

The copy is on the meta device, so it takes no memory. It runs in a forked process, where a cache
that it fills does no harm. A trial turns a layout that the model cannot take into an error that
gives the cause, before any rank has waited in a collective. It also finds code that runs on a
rank's part of the features or tokens, but does not give that part of the whole result.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from oarlock.distributed.collectives import GroupInfo
from oarlock.errors import InputError, LayoutMismatch, OarlockError, first_line, join_names
from oarlock.nn.attention import Attention, Positions
from oarlock.parallel import expert_parallel, sequence_parallel, split_rules, tensor_parallel
from oarlock.parallel.meta import run_in_subprocess
from oarlock.parallel.operator_trace import Call, OperatorRecorder, pair_traces
from oarlock.parallel.plan import ResolvedPlan
from oarlock.random.activation_sharding import ActivationSharding
from oarlock.random.seeds import snapshot_generators

_META = torch.device("meta")
_CPU = torch.device("cpu")
_MAX_DEGREE_SUGGESTED = 64


class ForwardArguments(NamedTuple):
    """The arguments of one call of the model's `forward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


# Given a device, returns a context manager that yields the arguments for a trial on that device.
ArgumentsFactory = Callable[[torch.device], contextlib.AbstractContextManager[ForwardArguments]]


class _Problem(NamedTuple):
    """Why a degree of tensor parallelism does not work, and in which module that showed."""

    cause: str
    module: str = "the model"


def try_meta_copy(model: nn.Module) -> nn.Module | None:
    """Returns a copy of the model on the meta device, or None if it cannot be copied."""
    try:
        return _meta_copy(model)
    except Exception:
        return None


def try_tensor_degree(
    model: nn.Module, plan: ResolvedPlan, degree: int, arguments: ArgumentsFactory
) -> ResolvedPlan:
    """Checks that the model runs when it is split over `degree` tensor ranks.

    Returns the plan with `joined_at`, `within_columns`, `was_tried` and `mismatch` filled in. If
    the model does not run, it raises an error that lists the degrees with which it does, or says
    what to change in the model.
    """
    return run_in_subprocess(functools.partial(_check_degree, model, plan, degree, arguments))


def find_token_mixing(
    model: nn.Module, plan: ResolvedPlan, whole: ArgumentsFactory, local: ArgumentsFactory
) -> LayoutMismatch | None:
    """Returns why a context rank, which gets the `local` arguments, would be wrong, if it would."""
    unsplit = replace(plan, columns=[], rows=[])

    def find() -> tuple[LayoutMismatch | None]:
        calls = _record(model, unsplit, 1, local, "context")
        pair_traces(calls, _record(model, unsplit, 1, whole, "context"))
        # An error that was returned by itself would be raised.
        return (split_rules.find_mismatch(calls, unsplit, "context"),)

    return run_in_subprocess(find)[0]


def _find_tensor_mismatch(
    model: nn.Module, plan: ResolvedPlan, degree: int, arguments: ArgumentsFactory
) -> LayoutMismatch | None:
    calls = _record(model, plan, degree, arguments, "tensor")
    pair_traces(calls, _record(model, plan, 1, arguments, "tensor"))
    return split_rules.find_mismatch(calls, plan, "tensor")


def _record(
    model: nn.Module, plan: ResolvedPlan, degree: int, arguments: ArgumentsFactory, axis: str
) -> list[Call]:
    """Returns the operators of `forward` on the first tensor rank, as far as it can be run."""
    calls: list[Call] = []
    split_aware = (Attention, Positions) if axis == "context" else ()
    restore_generators = snapshot_generators(_CPU)
    with contextlib.suppress(Exception):
        meta_copy, _ = _split_copy(model, plan, degree)
        recorder = OperatorRecorder(meta_copy, plan, split_aware)
        calls = recorder.calls
        with _trial_context(arguments, _META) as given, recorder:
            meta_copy(*given.args, **given.kwargs)
    restore_generators()
    return calls


def _check_degree(
    model: nn.Module, plan: ResolvedPlan, degree: int, arguments: ArgumentsFactory
) -> ResolvedPlan:
    """Does the work of `try_tensor_degree`, in the subprocess."""
    # If even the unsplit model fails on the meta device, only its weights' shapes are checked.
    try:
        can_simulate = _simulate(model, plan, 1, arguments, set()) is None
    except OarlockError:
        raise
    except Exception:  # The model cannot be copied.
        can_simulate = False
    within_columns: set[str] = set()

    def find_problem(plan: ResolvedPlan, degree: int) -> _Problem | None:
        indivisible = tensor_parallel.why_indivisible(model, plan, degree)
        if indivisible:
            return _Problem(indivisible)
        return _simulate(model, plan, degree, arguments, within_columns) if can_simulate else None

    variants = [plan]
    if can_simulate and plan.sequence_parallel:
        # Modules such as attention often read the sequence's length from their input, so the first
        # variant gives them the whole sequence.
        joined_at = tuple(sequence_parallel.modules_needing_whole_sequence(plan))
        variants.insert(0, replace(plan, joined_at=joined_at))
    problems = []
    for variant in variants:
        problem = find_problem(variant, degree)
        if problem is None:
            inside = frozenset(within_columns)
            mismatch = _find_tensor_mismatch(model, variant, degree, arguments)
            return replace(
                variant, within_columns=inside, was_tried=can_simulate, mismatch=mismatch
            )
        problems.append(problem)

    cause, module = problems[0]
    working_degrees = [
        other
        for other in range(2, max(_MAX_DEGREE_SUGGESTED, degree) + 1)
        if any(find_problem(variant, other) is None for variant in variants)
    ]
    if working_degrees or tensor_parallel.why_indivisible(model, plan, degree):
        raise InputError(
            f"mesh.tensor={degree} does not fit the model: {cause}.\n"
            f"Use one of these degrees: {join_names([1, *working_degrees], 12)}."
        )
    without_sequence_parallel = replace(plan, sequence_parallel=False)
    if plan.sequence_parallel and find_problem(without_sequence_parallel, degree) is None:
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
        module,
    )


def _simulate(
    model: nn.Module,
    plan: ResolvedPlan,
    degree: int,
    arguments: ArgumentsFactory,
    within_columns: set[str],
) -> _Problem | None:
    """Runs `forward` on a meta copy that is split as it would be on the first tensor rank.

    Returns what went wrong, if anything did. It adds to `within_columns` each module of
    `plan.chain` that is called between a column-parallel and a row-parallel layer, where the
    activations are split and a pipeline cannot be cut.
    """
    meta_copy, sharding = _split_copy(model, plan, degree)
    call_stack: list[str] = []
    last_column_layer = ""

    def on_enter(path: str, *_: object) -> None:
        nonlocal last_column_layer
        call_stack.append(path)
        if path in plan.columns:
            last_column_layer = path
        if sharding.column_output_ndim and path in plan.chain:
            within_columns.add(path)

    def on_exit(*_: object) -> None:
        call_stack.pop()

    for path, module in meta_copy.named_modules():
        module.register_forward_pre_hook(functools.partial(on_enter, path))
        module.register_forward_hook(on_exit)
    try:
        with _trial_context(arguments, _META) as given:
            meta_copy(*given.args, **given.kwargs)
    except Exception as error:
        path = call_stack[-1] if call_stack else ""
        where = path or "forward"
        return _Problem(f"in {where}, {first_line(error)}", where)
    if sharding.column_output_ndim:
        raise InputError(
            f"plan.columns: the output of {last_column_layer} is split, and never reaches a module "
            "in plan.rows. An output layer belongs under plan.vocabulary."
        )
    return None


def _split_copy(
    model: nn.Module, plan: ResolvedPlan, degree: int
) -> tuple[nn.Module, ActivationSharding]:
    """Returns a meta copy that is split as on the first tensor rank, and its layers' sharding."""
    meta_copy = _meta_copy(model)
    sharding = ActivationSharding((0, degree))
    group = GroupInfo(degree)
    if degree > 1:
        tensor_parallel.apply_tensor_parallel(
            meta_copy, plan, group, sharding, lambda local, shape, dim: local
        )
        if plan.sequence_parallel:
            sequence_parallel.apply_sequence_parallel(meta_copy, plan, group, sharding)
        expert_parallel.set_tensor_group(meta_copy, group, sharding)
    sharding.reset(splits_sequences=True)
    return meta_copy, sharding


def _meta_copy(model: nn.Module) -> nn.Module:
    """Copies the model to the meta device."""
    # `deepcopy` uses `memo[id(x)]` as the copy of `x`, and so does not copy that tensor's data.
    memo: dict[int, Tensor] = {
        id(p): nn.Parameter(p.detach().to(_META), p.requires_grad) for p in model.parameters()
    }
    memo |= {id(buffer): buffer.to(_META) for buffer in model.buffers()}
    # A computed attribute, such as the weight under the older weight_norm, refuses to be copied.
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().to(_META)
    return copy.deepcopy(model, memo)


@contextlib.contextmanager
def _trial_context(arguments: ArgumentsFactory, device: torch.device) -> Iterator[ForwardArguments]:
    """Yields the arguments for a trial, with `device` as the default device and no gradients."""
    with arguments(device) as given, device, torch.no_grad():
        yield given
