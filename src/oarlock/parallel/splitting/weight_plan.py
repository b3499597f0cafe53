"""Chooses which weights the tensor axis splits, and which rank holds each row or column.

As in Megatron-LM, weights are split in *stretches*, such as an attention or an MLP. Its first
layers are split by their outputs ("columns") and its last by their inputs ("rows"), so the whole
stretch costs one all-reduce. Embeddings and output layers are split by "vocabulary".
"""

import collections
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
from torch import nn

from oarlock.errors import InputError
from oarlock.nn import lora
from oarlock.parallel.plan import ResolvedPlan
from oarlock.parallel.splitting.feature_ids import FeatureSets, Ids
from oarlock.parallel.splitting.feature_trace import WeightUses
from oarlock.split import layouts

Role = Literal["columns", "rows", "vocabulary"]

# A checkpoint has a piece for each run of a weight.
_MAX_RUNS_PER_RANK = 64
# A smaller embedding or output layer is not worth a collective.
_MIN_VOCABULARY_SHARE = 0.01
_MIN_OUTPUT_GROWTH = 4
# A stretch that is narrower than its output by this factor, as an adapter is, saves too little.
_MAX_BOTTLENECK = 4


class WeightSplit(NamedTuple):
    """How a weight is split. Each rank holds as many indices as it would of a DTensor."""

    role: Role
    dim: int
    owners: bytes


WeightPlan = dict[str, WeightSplit]
"""The weights to split, under the names that `named_parameters` gives them."""


class _Member(NamedTuple):
    """A dimension of a weight that belongs to a stretch, with the set of each of its features."""

    name: str
    dim: int
    role: Role
    roots: Ids


def found_plan(
    uses: Mapping[str, WeightUses], sets: FeatureSets, ranks: int, blocks: Collection[str]
) -> WeightPlan:
    """Chooses the splits from a `FeatureTrace`. `blocks` are the paths of the model's blocks."""
    uses = {name: use for name, use in uses.items() if not use.is_written}
    sizes = {name: math.prod(map(len, use.ids)) for name, use in uses.items()}
    stretches = [members for members in _stretches(uses, sets) if _is_closed(members)]

    def merit(members: list[_Member]) -> tuple[bool, float]:
        """Puts the residual stream last, and the others by what they save for each number sent."""
        rows = [uses[member.name] for member in members if member.role == "rows"]
        columns = [uses[member.name] for member in members if member.role == "columns"]
        first_row = min(use.latest_product for use in rows)
        is_one_way = all(use.latest_product < first_row for use in columns)
        return is_one_way, sum(sizes[m.name] for m in members) / sum(map(_output_width, rows))

    plan: WeightPlan = {}
    for members in sorted(stretches, key=merit, reverse=True):
        is_free = not any(m.name in plan or uses[m.name].is_looked_up for m in members)
        rows = [member for member in members if member.role == "rows"]
        is_wide = any(len(m.roots) * _MAX_BOTTLENECK > _output_width(uses[m.name]) for m in rows)
        if is_free and is_wide:
            plan |= _divide(members, ranks)

    in_stretches = {m.name for members in stretches for m in members if m.role == "columns"}
    prefixes = tuple(f"{path}." for path in blocks if path)
    latest = max((use.latest_product for use in uses.values()), default=0)
    for name, use in uses.items():
        dim = 0 if use.is_looked_up else min(use.outer, default=0)
        width = len(use.ids[dim])
        # An output layer is wider than its input. It comes last, or else is much wider.
        growth = width**2 / max(1, sizes[name])
        is_output = bool(use.outer) and name not in in_stretches and not name.startswith(prefixes)
        is_output &= growth >= (1 if use.latest_product == latest else _MIN_OUTPUT_GROWTH)
        is_large = sizes[name] >= _MIN_VOCABULARY_SHARE * sum(sizes.values())
        if name not in plan and is_large and (use.is_looked_up or is_output):
            owners = layouts.even(width, ranks)
            if len(set(owners)) == ranks:
                plan[name] = WeightSplit("vocabulary", dim, owners)
    return {name: plan[name] for name in uses if name in plan}


def _output_width(use: WeightUses) -> int:
    return max((len(use.ids[dim]) for dim in use.outer), default=1)


def _stretches(uses: Mapping[str, WeightUses], sets: FeatureSets) -> Iterator[list[_Member]]:
    """Groups the weights' dimensions whose features have met."""
    members: list[_Member] = []
    for name, use in uses.items():
        for dim in sorted(use.outer | use.inner):
            role: Role = "columns" if dim in use.outer else "rows"
            members.append(_Member(name, dim, role, sets.roots(use.ids[dim])))
    if not members:
        return
    groups = FeatureSets(1)
    numbers = groups.new_ids(len(members))
    roots = np.concatenate([member.roots for member in members])
    holders = numbers.repeat([len(member.roots) for member in members])
    _, first, inverse = np.unique(roots, return_index=True, return_inverse=True)
    pairs = np.unique(holders * len(members) + holders[first][inverse])
    groups.unite(*np.divmod(pairs, len(members)))
    by_group = collections.defaultdict(list)
    for member, group in zip(members, groups.roots(numbers).tolist(), strict=True):
        by_group[group].append(member)
    yield from by_group.values()


def _is_closed(members: list[_Member]) -> bool:
    """Returns whether a group has a beginning and an end, which are different weights."""
    has_both = {member.role for member in members} == {"columns", "rows"}
    return has_both and len({member.name for member in members}) == len(members)


def _divide(members: list[_Member], ranks: int) -> WeightPlan:
    """Deals out a stretch's heads or neurons. Returns nothing if they do not divide evenly."""
    columns, rows = (
        np.concatenate([member.roots for member in members if member.role == role])
        for role in ("columns", "rows")
    )
    units = np.intersect1d(columns, rows)
    # A stretch may have several kinds of units, such as heads and neurons, which differ in size.
    places = [np.searchsorted(units, m.roots).clip(max=len(units) - 1) for m in members]
    is_unit = [units[place] == m.roots for place, m in zip(places, members, strict=True)]
    sizes = [
        np.bincount(p[own], minlength=len(units)) for p, own in zip(places, is_unit, strict=True)
    ]
    _, kinds = np.unique(np.stack(sizes), axis=1, return_inverse=True)
    unit_owners = np.zeros(len(units), np.uint8)
    for kind in np.unique(kinds):
        is_kind = kinds.flatten() == kind
        unit_owners[is_kind] = layouts.as_array(layouts.even(int(is_kind.sum()), ranks))

    plan = {}
    for member, place, own in zip(members, places, is_unit, strict=True):
        owners = unit_owners[place]
        wanted = np.array(layouts.counts_of(layouts.even(len(owners), ranks), ranks))
        missing = wanted - np.bincount(owners[own], minlength=ranks)
        if not wanted.all() or (missing < 0).any():
            return {}
        # The features that lead nowhere, or that all heads share, fill the ranks up.
        owners[~own] = np.arange(ranks).repeat(missing)
        if len(layouts.runs_of(owners.tobytes())) > _MAX_RUNS_PER_RANK * ranks:
            return {}
        plan[member.name] = WeightSplit(member.role, member.dim, owners.tobytes())
    return plan


def given_plan(model: nn.Module, plan: ResolvedPlan, ranks: int) -> WeightPlan:
    """Returns the splits that `plan.columns`, `plan.rows` and `plan.vocabulary` ask for."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    roles: dict[str, Role] = {}
    splits: WeightPlan = {}
    layers: dict[str, str] = {}
    role: Role
    for role in ("columns", "rows", "vocabulary"):
        for path in getattr(plan, role):
            if roles.setdefault(path, role) != role:
                raise InputError(f"plan.{role}: '{path}' is under plan.{roles[path]} too.")
            for weight, dim in _matrices(model.get_submodule(path), path, role):
                owners = _owners_by_parts(weight.shape[dim], plan.parts.get(path, [1]), ranks)
                if len(set(owners)) < ranks:
                    raise InputError(
                        f"mesh.tensor={ranks} does not fit the model: the {len(owners)} features "
                        f"of {path} leave a rank with none."
                    )
                name = names[weight]
                first = splits.setdefault(name, WeightSplit(role, dim, owners))
                if (first.dim, first.owners) != (dim, owners):
                    raise InputError(
                        f"plan: {layers[name]} and {path} are tied, but split differently."
                    )
                layers.setdefault(name, path)
    return splits


def _matrices(layer: nn.Module, path: str, role: Role) -> Iterator[tuple[nn.Parameter, int]]:
    """Yields a layer's weight and its adapter's, with the dimension that the role splits."""
    parameters = dict(layer.named_parameters(recurse=False))
    weight = parameters.get("weight")
    if weight is None and hasattr(layer, "weight"):
        raise InputError(
            f"plan.{role}: the weight of '{path}' is computed, as weight_norm's is, "
            "and so cannot be split."
        )
    if weight is None or weight.ndim != 2:
        expected = "an embedding or a linear layer" if role == "vocabulary" else "a linear layer"
        raise InputError(f"plan.{role}: '{path}' is a {type(layer).__name__}, not {expected}.")
    dim = int(role == "rows")
    is_transposed = type(layer).__name__ == "Conv1D"  # It is the linear layer of GPT-2.
    yield weight, dim ^ is_transposed
    adapter = parameters.get(lora.DOWN if role == "rows" else lora.UP)
    if adapter is not None:
        yield adapter, dim


def _owners_by_parts(length: int, parts: list[int], ranks: int) -> bytes:
    """Splits each part of a fused layer by itself, or the layer as one if they do not divide."""
    if any(length * part % (sum(parts) * ranks) for part in parts):
        return layouts.even(length, ranks)
    return b"".join(layouts.even(length * part // sum(parts), ranks) for part in parts)
