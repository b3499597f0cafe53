"""Cuts the chain into pipeline stages of about equal cost."""

import itertools
from collections.abc import Collection, Mapping
from typing import NamedTuple

from oarlock.errors import InputError, join_names, suggest
from oarlock.parallel.pipeline.tracing import ChainTrace


def link_costs(trace: ChainTrace, recomputed: list[str]) -> list[int]:
    """Returns the floating-point operations at each position of the chain, in a training step.

    `recomputed` has the blocks whose backward pass repeats their forward pass.
    """
    costs = []
    for path, both, forward in zip(trace.chain, trace.costs, trace.forward_costs, strict=True):
        has_backward = both > forward
        is_recomputed = any(f"{block}.".startswith(f"{path}.") for block in recomputed)
        costs.append(both + forward if has_backward and is_recomputed else both)
    return costs


def barred_starts(trace: ChainTrace, given: Collection[str], keeps_state: bool) -> dict[int, str]:
    """Returns the positions at which no stage may begin, each with the cause.

    Args:
        trace: What `forward` does.
        given: The `plan.chain` of the user. If there is one, only its modules may begin a stage.
        keeps_state: Whether a weight or a buffer that `forward` changes must be on a single stage.
    """
    barred = {}
    for position, path in enumerate(trace.chain):
        if given and path not in given:
            barred[position] = f"{path} is not in plan.chain"
    for pin in trace.pins:
        if keeps_state or not pin.is_for_state:
            barred |= dict.fromkeys(range(pin.first + 1, pin.last + 1), pin.cause)
    return barred


def partition_chain(
    paths: list[str],
    costs: list[int],
    count: int,
    given: list[str] | None,
    barred: Mapping[int, str],
) -> list[range]:
    """Cuts the chain into `count` stages, and returns the positions of each stage.

    Args:
        paths: The path of the link at each position.
        costs: The cost of each position, by which the stages are balanced.
        count: The number of stages.
        given: The `pipeline.cuts` setting, which names the first module of each stage but the
            first. If it is None, the cuts are chosen to balance the costs.
        barred: The positions at which no stage may begin, each with the cause.
    """
    allowed = [position for position in range(1, len(paths)) if position not in barred]
    if given is not None:
        starts = _given_starts(paths, given, barred, count)
    elif len(allowed) < count - 1:
        raise _too_few_cuts(paths, len(allowed) + 1, count, barred)
    else:
        starts = _balanced_starts(costs, allowed, count)
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, len(paths)])]


def _too_few_cuts(paths: list[str], most: int, count: int, barred: Mapping[int, str]) -> InputError:
    calls = join_names(dict.fromkeys(paths)) if paths else "no submodule that has parameters"
    causes = list(dict.fromkeys(cause for position, cause in barred.items() if position))
    why = f" Other cuts are ruled out, because {'; '.join(causes[:3])}." if causes else ""
    return InputError(
        f"mesh.pipeline: the model can be cut into {most} stage{'s' * (most > 1)} at most, but "
        f"this schedule on these ranks needs {count}. A stage begins at a call of a module, and "
        f"forward calls {calls}.{why} List smaller modules in plan.chain, or use mesh.shard."
    )


def _given_starts(
    paths: list[str], cuts: list[str], barred: Mapping[int, str], count: int
) -> list[int]:
    """Returns the first link of each stage from `pipeline.cuts`, or raises if those are invalid."""
    for path in cuts:
        if path not in paths:
            raise InputError(
                f"pipeline.cuts: no stage can begin at '{path}', unless plan.chain lists it. "
                f"{suggest(path, paths)}"
            )
        if paths.index(path) in barred:
            cause = barred[paths.index(path)]
            raise InputError(f"pipeline.cuts: no stage can begin at '{path}', because {cause}.")
    starts = [0, *map(paths.index, cuts)]
    if len(starts) != count or starts != sorted(set(starts)):
        raise InputError(
            f"pipeline.cuts: {count} stages need {count - 1} cuts, in order and "
            f"after its start. Given: {join_names(cuts)}."
        )
    return starts


class _ChainSplit(NamedTuple):
    """A way to cut the chain's first links into stages. The split that sorts first is best."""

    max_cost: int
    sum_of_squared_costs: int
    starts: list[int]


def _balanced_starts(costs: list[int], allowed: list[int], count: int) -> list[int]:
    """Returns the first link of each stage, chosen among `allowed` by dynamic programming.

    The slowest stage sets the pace, so it is made as cheap as possible. Ties go to the split with
    the most even stages.
    """
    # Each cost is raised by 1, so that links without any counted operation are spread out too.
    cost_before = list(itertools.accumulate((cost + 1 for cost in costs), initial=0))
    # For each `stop`, the best split of the links before it. Each round adds one stage.
    best = {
        stop: _ChainSplit(cost_before[stop], cost_before[stop] ** 2, [0])
        for stop in [*allowed, len(costs)]
    }
    for _ in range(count - 1):
        candidates: dict[int, list[_ChainSplit]] = {}
        for start, split in best.items():
            for stop in best:
                if stop > start:
                    cost = cost_before[stop] - cost_before[start]
                    extended = _ChainSplit(
                        max(split.max_cost, cost),
                        split.sum_of_squared_costs + cost**2,
                        [*split.starts, start],
                    )
                    candidates.setdefault(stop, []).append(extended)
        best = {stop: min(splits) for stop, splits in candidates.items()}
    return best[len(costs)].starts
