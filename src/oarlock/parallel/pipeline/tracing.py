"""Traces the model's `forward` on the first batch, to learn where a pipeline can cut it.

The trace runs in a forked process: twice in training mode, to see what one pass leaves for the
next, and once in evaluation mode. Its large tensors have shapes but no memory (see `shape_only`),
so a model of any size takes seconds.

A *position* is an index into the chain. What `forward` does between two calls of links belongs to
the position of the earlier one.
"""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from oarlock import compat
from oarlock.errors import InputError
from oarlock.nn.table import Table
from oarlock.parallel import meta
from oarlock.parallel.buffers import buffer_slots
from oarlock.parallel.pipeline.interception import ModelMap, name_of_call
from oarlock.parallel.pipeline.links import find_links
from oarlock.parallel.pipeline.observation import OUTPUT, Observation
from oarlock.parallel.plan import ResolvedPlan
from oarlock.parallel.trial import ArgumentsFactory
from oarlock.random.seeds import seed_generators
from oarlock.shape_only.mode import shape_only

_CPU = torch.device("cpu")


class Pin(NamedTuple):
    """Positions that have to be on one stage, and why.

    Attributes:
        is_for_state: Whether the pin only keeps a changing weight or buffer from having two copies.
    """

    first: int
    last: int
    cause: str
    is_for_state: bool = False


@dataclass(frozen=True)
class ChainTrace:
    """What a pipeline has to know about `forward`.

    Attributes:
        links: The paths of all the links, including any that `forward` has not called.
        chain: The path of the link at each position.
        transitions: The names of each two calls that have followed each other.
        costs: Each position's floating-point operations in training, with the backward pass.
        forward_costs: Each position's floating-point operations in evaluation.
        last_uses: For each origin of values, the last position that uses one.
        users: For each link, the positions at which code outside it uses its weights or buffers.
        written_buffers: The position that changes each saved buffer outside the links.
        pins: The positions that no cut may part.
        batch_readers: The positions that are given a part of the batch, if `plan.chain` lists all
            that `forward` does. Otherwise None.
    """

    links: list[str]
    chain: list[str]
    transitions: set[tuple[str, str]]
    costs: list[int]
    forward_costs: list[int]
    last_uses: dict[str, int]
    users: dict[str, set[int]]
    written_buffers: dict[str, int]
    pins: list[Pin]
    batch_readers: set[int] | None


def trace_model(
    model: nn.Module,
    plan: ResolvedPlan,
    arguments: ArgumentsFactory,
    companions: Mapping[str, nn.Module],
) -> ChainTrace:
    """Returns the trace of a model, which it leaves as it is.

    `companions` has a copy of each companion on the meta device. If `forward` fails without the
    values of its large tensors, it is traced with them, provided that the model has its weights.
    """
    trace = functools.partial(_trace_in_subprocess, model, plan, arguments, companions)
    try:
        return meta.run_in_subprocess(functools.partial(trace, shape_only))
    except meta.SubprocessFailure as error:
        if any(parameter.is_meta for parameter in model.parameters()):
            raise InputError(
                "mesh.pipeline: forward has to run once on the CPU without the values of the "
                f"weights, to find the cuts, and it cannot: {error}"
            ) from error
    try:
        return meta.run_in_subprocess(functools.partial(trace, contextlib.nullcontext))
    except meta.SubprocessFailure as error:
        raise InputError(
            f"mesh.pipeline: forward has to run once on the CPU, to find the cuts, and it fails: "
            f"{error}"
        ) from error


def _trace_in_subprocess(
    model: nn.Module,
    plan: ResolvedPlan,
    arguments: ArgumentsFactory,
    companions: Mapping[str, nn.Module],
    computing: Callable[[], contextlib.AbstractContextManager[object]],
) -> ChainTrace:
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_meta and tensor.is_shared():  # A write would reach the parent process.
            tensor.data = tensor.data.clone()
    model_map = ModelMap(model, find_links(model, plan))

    def observe(earlier: Observation | None = None) -> Observation:
        seed_generators(0, _CPU)
        observation = Observation(model, model_map, earlier)
        with arguments(_CPU) as given:
            kwargs: dict[str, Any] = given.kwargs
            if "context" in kwargs:
                kwargs = kwargs | {"context": replace(kwargs["context"], companions=companions)}
            observation.watch(given.args, kwargs)
        return observation

    with computing():
        for module in (model, *companions.values()):
            meta.allocate(module, _CPU, _CPU)
        with torch.enable_grad():
            observations = [observe()]
            observations.append(observe(observations[0]))
        model.eval()
        # A model that cannot be evaluated can still be trained.
        with torch.no_grad(), contextlib.suppress(Exception):
            observations.append(observe())
    return _summarise(observations, model_map, plan)


def _summarise(
    observations: Sequence[Observation], model: ModelMap, plan: ResolvedPlan
) -> ChainTrace:
    """Returns the trace for the observations of training, and any of evaluation after them."""
    training = observations[0]
    evaluation = observations[-1]
    given = {path: path for path in plan.chain if path in model.links}
    calls = _merge_orders([*(observation.calls for observation in observations), given])
    positions = {name: position for position, name in enumerate(calls)}
    positions |= {"": 0, OUTPUT: len(calls)}

    def merged(found: Iterable[Mapping[str, set[str]]]) -> dict[str, set[int]]:
        result: dict[str, set[int]] = {}
        for by_key in found:
            for key, names in by_key.items():
                result.setdefault(key, set()).update(positions[name] for name in names)
        return result

    costs = [0] * max(1, len(calls))
    forward_costs = costs.copy()
    for name in positions.keys() - {OUTPUT}:
        forward_costs[positions[name]] += evaluation.costs[name]
        was_dropped = name in evaluation.calls and name not in training.calls
        costs[positions[name]] += (
            3 * evaluation.costs[name] if was_dropped else training.costs[name]
        )

    chain = list(calls.values())
    pins = _pins_for_repeated_calls(chain, model, plan)
    for observation in observations:
        pins += _pins_for_hidden_paths(observation, positions)
    uses = merged(observation.tensor_uses for observation in observations)
    written_buffers = {}
    in_links = {module for link in model.links.values() for module in link.modules()}
    for name, written in merged(o.tensor_writes for o in observations).items():
        path, _, key = name.rpartition(".")
        module = model.modules.get(path)
        if module is None:  # `forward` has made the module.
            continue
        is_buffer = not isinstance(getattr(module, key), nn.Parameter)
        is_outside = is_buffer and module not in in_links
        # Every stage repeats what comes before the first link.
        is_at_start = all(o.tensor_writes.get(name, set()) <= {""} for o in observations)
        if (is_buffer and not compat.is_persistent(module, key)) or (is_outside and is_at_start):
            continue
        touched = written | uses.get(name, set())
        pins.append(Pin(min(touched), max(touched), f"forward changes {name}", not is_outside))
        if is_outside:
            written_buffers[name] = min(written)

    batch_readers = None
    if given.keys() >= set(chain) and all(o.only_calls_links for o in observations):
        batch_readers = {positions[name] for o in observations for name in o.batch_readers}
    value_uses = merged(observation.value_uses for observation in observations)
    return ChainTrace(
        links=list(model.links),
        chain=chain,
        transitions={pair for o in observations for pair in itertools.pairwise(o.calls)},
        costs=costs[: len(chain)],
        forward_costs=forward_costs[: len(chain)],
        last_uses={origin: max(used) for origin, used in value_uses.items()},
        users=merged(observation.link_uses for observation in observations),
        written_buffers=written_buffers,
        pins=pins,
        batch_readers=batch_readers,
    )


def _merge_orders(orders: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Returns the calls of all the orders. One that the first lacks goes after its predecessor."""
    paths: dict[str, str] = {}
    names: list[str] = []
    for order in orders:
        position = 0
        for name, path in order.items():
            if name not in paths:
                paths[name] = path
                names.insert(position, name)
            position = names.index(name) + 1
    return {name: paths[name] for name in names}


def _pins_for_hidden_paths(observation: Observation, positions: Mapping[str, int]) -> list[Pin]:
    """Keeps on one stage the two ends of each path that a result takes and that no tape records."""
    pins = []
    for maker, user in sorted(observation.hidden_uses):
        cause = f"{maker} hands a result on in a way that Oarlock cannot follow"
        pins.append(Pin(positions[maker], positions[user], cause))
    for maker, is_in_link, user in sorted(observation.carried_uses):
        cause = f"the next pass uses what forward keeps from {maker} or from the code after it"
        pins.append(Pin(positions[user], positions[maker], cause, is_in_link))
    for name in sorted(observation.differentiations):
        pins.append(Pin(0, positions[name], "forward itself calls autograd"))
    return pins


def _pins_for_repeated_calls(chain: list[str], model: ModelMap, plan: ResolvedPlan) -> list[Pin]:
    """Keeps the calls of a link on one stage, unless it is a small layer that several may hold."""
    pins = []
    for path, count in Counter(chain).items():
        if count == 1:
            continue
        link = model.links[path]
        positions = [position for position, other in enumerate(chain) if other == path]
        has_block = any(f"{block}.".startswith(f"{path}.") for block in plan.blocks)
        has_table = any(isinstance(module, Table) for module in link.modules())
        has_state = any(compat.is_persistent(*slot) for slot in buffer_slots(link))
        if has_block or has_table or has_state:
            pins.append(Pin(positions[0], positions[-1], f"forward calls {path} {count} times"))
        for number, position in enumerate(positions[1:], 2):
            cause = f"no stage can begin with {name_of_call(path, number)}"
            pins.append(Pin(position - 1, position, cause))
    return pins
