"""Estimates a layout's step time and memory by formulas, from the profile of the unsplit model.

It is quick enough to try thousands of layouts. The ranks of a pipeline differ in what they hold, so
most quantities here are arrays with a value for each of those ranks. A *link* is a module at which
a pipeline can be cut, and a *pass* is the forward and backward computation for one micro-batch.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from oarlock.data.batch_split import BatchSplit
from oarlock.distributed.layout import Layout
from oarlock.parallel.pipeline.cuts import partition_chain
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.parallel.plan import ResolvedPlan
from oarlock.planner.hardware import (
    HOP_SECONDS,
    LAUNCH_SECONDS,
    MAX_OVERLAP,
    PCIE_BANDWIDTH,
    Hardware,
)
from oarlock.planner.profile import ModelProfile, cost_key
from oarlock.settings import Settings

# A value for each rank of the pipeline.
_PerRank = NDArray[np.float64]
_Amount = _PerRank | float
# The costs of each rank's links, added up. See `CostModel._sum_by_rank` for the keys.
_RankCosts = dict[str, _PerRank]

# The operators that the engine adds for each pass of a layer, block or stage that communicates.
_OPERATORS_PER_TRANSFER = 20
# Repeating only a block's cheap operators is taken to cost this share of its forward pass.
_CHEAP_SHARE = 0.25

Recompute = bool | Literal["selective", "auto"]


@dataclass(frozen=True)
class Candidate:
    """One way to run the job: a layout, with a value for each option that the planner may choose.

    None of these options changes the result of the run. With `recompute: auto`, `recomputed` is the
    share of the blocks that are recomputed.
    """

    layout: Layout
    batch_split: BatchSplit
    schedule: PipelineSchedule
    recompute: Recompute
    keep_gathered: bool
    offload: bool
    cuts: tuple[str, ...] | None = None
    recomputed: float = 1.0

    @property
    def recomputed_share(self) -> float:
        """The share of the blocks that are recomputed, in whole or in part."""
        return self.recomputed if self.recompute else 0.0


class StepTime(NamedTuple):
    """The seconds of a step on the slowest rank, without the traffic that computation hides."""

    compute: float
    within_hosts: float
    between_hosts: float
    bubble: float

    @property
    def total(self) -> float:
        """The seconds of the whole step."""
        return sum(self)


class _WeightSet(NamedTuple):
    """Weights that are sharded and replicated over the same ranks."""

    trained: _PerRank
    """The bytes of the trained weights before sharding. `frozen` is the same for frozen ones."""
    frozen: _PerRank
    shards: int
    replicas: int
    stride: int
    """The distance between the ranks that hold neighbouring shards."""


class CostModel:
    """Scales the profile of one model to any candidate, on the given hardware.

    `mean_length` gives, for a cut, the mean length of a pass as a share of the profiled pass's.
    """

    def __init__(
        self,
        profile: ModelProfile,
        plan: ResolvedPlan,
        settings: Settings,
        hardware: Hardware,
        mean_length: Callable[[BatchSplit], float],
    ) -> None:
        self._mean_length = mean_length
        self._profile = profile
        self._plan = plan
        self._hardware = hardware
        is_half = settings.precision in ("bf16", "fp16")
        # The size of weights as FSDP gathers them, relative to that of the master weights.
        self._gathered_ratio = 0.5 if is_half and settings.sharding.gather_in == "compute" else 1
        self._rank_costs = functools.cache(self._sum_by_rank)

    def peak_memory(self, candidate: Candidate) -> float:
        """Returns the peak bytes on the rank that needs most."""
        costs = self._rank_costs(candidate.schedule, candidate.cuts, candidate.recompute is True)
        per_pass, working = self._activation_memory(candidate, costs)
        in_flight = _passes_in_flight(candidate.schedule, candidate.batch_split.passes)
        return float(np.max(self._weight_memory(candidate, costs) + per_pass * in_flight + working))

    def step_time(self, candidate: Candidate) -> StepTime:
        """Returns the time of a step on the slowest rank."""
        costs = self._rank_costs(candidate.schedule, candidate.cuts, candidate.recompute is True)
        passes = candidate.batch_split.passes
        compute = self._compute_seconds(candidate, costs)
        traffic = _Traffic(self._hardware, candidate.layout)
        self._add_activation_traffic(candidate, costs, traffic)
        slowest_pass = np.max(compute + traffic.seconds.sum(0))
        bubble = slowest_pass * _idle_passes(candidate.schedule, passes)
        traffic.seconds *= passes
        self._add_weight_traffic(candidate, costs, traffic, compute)
        slowest = np.argmax(compute * passes + traffic.seconds.sum(0))
        within_hosts, between_hosts = traffic.seconds[:, slowest].tolist()
        return StepTime(
            float(compute[slowest] * passes), within_hosts, between_hosts, float(bubble)
        )

    def _cut_stages(
        self, schedule: PipelineSchedule, cuts: tuple[str, ...] | None, recompute: bool
    ) -> list[range]:
        """Returns the links of each stage, balanced by their FLOPs as the engine does."""
        links = self._profile.links
        if schedule.ranks == 1:
            return [range(len(links))]
        keys = [
            cost_key(direction, in_block, is_split)
            for direction, in_block in _pass_parts(recompute)
            for is_split in (False, True)
        ]
        flops = [sum(link[key] for key in keys) for link in links]
        given_cuts = list(cuts) if cuts else None
        return partition_chain(self._plan.chain, flops, len(schedule.owners), given_cuts, {})

    def _sum_by_rank(
        self, schedule: PipelineSchedule, cuts: tuple[str, ...] | None, recompute: bool
    ) -> _RankCosts:
        """Cuts the chain into stages, and adds up the costs of the links on each pipeline rank.

        Beside the profile's keys, the result has these:

        - "stages" and "units": how many pipeline stages and FSDP units the rank has.
        - "stage inputs": the bytes that its stages receive for each sample.
        - "trained <axis>" and "frozen <axis>": the bytes of its weights that this axis splits.
        - "root share": the fraction of the rank's weight bytes that is in FSDP's root unit.
        - "unit share": the fraction that is in the rank's largest other FSDP unit.
        """
        links = self._profile.links
        all_stages = self._cut_stages(schedule, cuts, recompute)
        costs: _RankCosts = defaultdict(lambda: np.zeros(schedule.ranks))
        for rank in range(schedule.ranks):
            stages = [
                stage
                for stage, owner in zip(all_stages, schedule.owners, strict=False)
                if owner == rank
            ]
            local_links = {link for stage in stages for link in stage}
            for link in local_links:
                for key, amount in links[link].items():
                    costs[key][rank] += amount
            costs["stages"][rank] = len(stages)
            previous_links = [max(0, stage[0] - 1) for stage in stages]
            costs["stage inputs"][rank] = sum(links[link]["output"] for link in previous_links)
            unit_bytes: Counter[str] = Counter()
            for weight in self._profile.weights:
                if not weight.links or weight.links & local_links:
                    kind = "trained" if weight.is_trained else "frozen"
                    costs[f"{kind} {weight.split_by}"][rank] += weight.nbytes
                    unit_bytes[weight.unit] += weight.nbytes
            total_bytes = max(1, unit_bytes.total())
            costs["root share"][rank] = unit_bytes.pop("", 0) / total_bytes
            costs["unit share"][rank] = max(unit_bytes.values(), default=0) / total_bytes
            costs["units"][rank] = len(unit_bytes) + 1
        return costs

    def _per_tensor_rank(
        self, costs: Mapping[str, _Amount], quantity: str, in_block: bool, layout: Layout
    ) -> _Amount:
        """Returns how much of a quantity, such as the forward FLOPs, falls to one tensor rank.

        `in_block` selects either the amount within the modules of `plan.blocks`, or the amount
        outside them.
        """
        # Within blocks, sequence parallelism also divides the work that every tensor rank would
        # otherwise repeat.
        splits_sequence = self._plan.sequence_parallel and in_block and quantity != "weight copies"
        sequence_parts = layout.tensor if splits_sequence else 1
        whole = costs[cost_key(quantity, in_block, is_split=False)] / sequence_parts
        return whole + costs[cost_key(quantity, in_block, is_split=True)] / layout.tensor

    def _weight_sets(self, costs: _RankCosts, layout: Layout) -> list[_WeightSet]:
        """Returns all weights as one set, or under expert parallelism the experts' as a second."""
        trained = costs["trained none"] + costs["trained tensor"] / layout.tensor
        frozen = costs["frozen none"] + costs["frozen tensor"] / layout.tensor
        trained_experts = costs["trained expert"] / layout.expert
        frozen_experts = costs["frozen expert"] / layout.expert
        stride = layout.context * layout.tensor
        if layout.expert == 1:
            trained = trained + trained_experts
            frozen = frozen + frozen_experts
            return [_WeightSet(trained, frozen, layout.shard, layout.replicate, stride)]
        dense = _WeightSet(trained, frozen, layout.shard, layout.replicate, stride)
        experts = _WeightSet(
            trained_experts,
            frozen_experts,
            layout.expert_shard,
            layout.expert_replicate,
            layout.expert,
        )
        return [dense, experts]

    def _weight_memory(self, candidate: Candidate, costs: _RankCosts) -> _Amount:
        """Returns the bytes of weights, gradients, optimizer state and FSDP's gathered copies."""
        layout = candidate.layout
        other = self._profile.other_memory
        ratio = self._gathered_ratio
        root = costs["root share"]
        unit = costs["unit share"]
        total: _Amount = other.replicated + other.sharded_tables / layout.table
        if not candidate.offload:
            total += other.companions / layout.shard
        for weights in self._weight_sets(costs, layout):
            trained = weights.trained
            frozen = weights.frozen
            if not candidate.offload or self._hardware.is_cpu:
                total += (trained * (2 + self._profile.state_ratio) + frozen) / weights.shards
            if not _uses_fsdp(candidate):
                continue
            # Either all weights stay gathered, or only the root unit and two other units are
            # gathered at any moment.
            stays_gathered = candidate.keep_gathered or layout.pipeline > 1
            gathered_share = 1 + unit if stays_gathered else root + 2 * unit
            total += (trained + frozen) * ratio * gathered_share
            # A pipeline keeps all gradients unsharded until its passes are over.
            gradient_share = 1 + unit if layout.pipeline > 1 else root + unit * (1 + ratio)
            total += trained * gradient_share
        return total

    def _activation_memory(
        self, candidate: Candidate, costs: _RankCosts
    ) -> tuple[_Amount, _Amount]:
        """Returns two sizes of activations, in bytes.

        The first is what one pass saves for its backward half, which a pipeline holds once for each
        pass in flight. The second is the temporary memory of the pass that is running.
        """
        layout = candidate.layout
        micro_batch = candidate.batch_split.largest_pass
        samples = micro_batch / layout.context
        # If FSDP gathers the weights in 16 bits, autocast makes no 16-bit copies of them.
        has_copies = not (_uses_fsdp(candidate) and self._gathered_ratio < 1)

        def saved(costs: Mapping[str, _Amount], in_block: bool) -> _Amount:
            activations = self._per_tensor_rank(costs, "activations", in_block, layout) * samples
            if not has_copies:
                return activations
            return activations + self._per_tensor_rank(costs, "weight copies", in_block, layout)

        per_pass = saved(costs, in_block=False)
        working: _Amount = self._profile.working_bytes * samples / layout.tensor**0.5
        in_blocks = saved(costs, in_block=True)
        if layout.context > 1:  # Attention saves the keys and values of the whole sequence.
            in_blocks += costs["keys and values"] * micro_batch / layout.tensor
        share = candidate.recomputed_share
        per_pass += in_blocks * (1 - share)
        if share:
            sequence_parts = layout.tensor if self._plan.sequence_parallel else 1
            per_pass += costs["block inputs"] * samples / sequence_parts * share
            working += saved(self._profile.largest_block, in_block=True)
        if candidate.recompute == "selective":
            per_pass += self._per_tensor_rank(costs, "costly results", True, layout) * samples
        return per_pass, working

    def _compute_seconds(self, candidate: Candidate, costs: _RankCosts) -> _PerRank:
        """Returns the time of one pass without its traffic.

        The device does the arithmetic while the host launches operators, and the two overlap.
        """
        hardware = self._hardware
        layout = candidate.layout
        flops = np.zeros(layout.pipeline)
        operators = np.zeros(layout.pipeline)
        for direction, in_block in _pass_parts(False):
            flops += self._per_tensor_rank(costs, direction, in_block, layout)
            operators += costs[cost_key(f"{direction} calls", in_block, is_split=False)]
        share = candidate.recomputed_share
        repeated = self._per_tensor_rank(costs, "forward", True, layout) * share
        flops += repeated * (_CHEAP_SHARE if candidate.recompute == "selective" else 1)
        operators += costs[cost_key("forward calls", True, is_split=False)] * share
        split = candidate.batch_split
        flops *= split.largest_pass * self._mean_length(split) / layout.context
        communicates = {
            "tensor traffic calls": layout.tensor > 1,
            "keys and values calls": layout.context > 1,
            "dispatched tokens calls": layout.expert > 1,
            "stages": layout.pipeline > 1,
            "units": _uses_fsdp(candidate),
        }
        transfers = sum(costs[key] for key, applies in communicates.items() if applies)
        operators += _OPERATORS_PER_TRANSFER * transfers
        device_seconds = flops / (hardware.flops * hardware.efficiency)
        host_seconds = operators * LAUNCH_SECONDS
        overlap = np.minimum(device_seconds, host_seconds) * MAX_OVERLAP
        return device_seconds + host_seconds - overlap

    def _add_activation_traffic(
        self, candidate: Candidate, costs: _RankCosts, traffic: "_Traffic"
    ) -> None:
        """Adds the traffic of one pass's activations, none of which computation hides."""
        layout = candidate.layout
        samples = candidate.batch_split.largest_pass * self._mean_length(candidate.batch_split)
        # Once forward, once backward, and perhaps once more to recompute.
        rounds = 2 + candidate.recomputed_share

        def sent(key: str, times: float, parts: int) -> tuple[_PerRank, _PerRank]:
            """Returns the bytes and the number of calls for sending `costs[key]` `times` times.

            Other axes of the mesh split the data into `parts` parts, and a rank sends only one.
            """
            return costs[key] * samples * times / parts, costs[f"{key} calls"] * times

        size, calls = sent("tensor traffic", rounds, layout.context)
        traffic.add_ring(size, calls, layout.tensor, stride=1)
        size, calls = sent("keys and values", rounds, layout.tensor)
        traffic.add_ring(size, calls, layout.context, stride=layout.tensor)
        # Tokens go to their experts, and come back.
        size, calls = sent("dispatched tokens", 2 * rounds, layout.context * layout.tensor)
        traffic.add_all_to_all(size, calls, layout.expert)
        if self._profile.other_memory.sharded_tables:
            size, calls = sent("table rows", 2, layout.context)
            traffic.add_all_to_all(size, calls, layout.table)
        if layout.pipeline > 1:
            size, _ = sent("stage inputs", 2, layout.context)
            traffic.add_point_to_point(size)

    def _add_weight_traffic(
        self, candidate: Candidate, costs: _RankCosts, traffic: "_Traffic", compute: _PerRank
    ) -> None:
        """Adds the traffic of a step's weights and gradients. `compute` is the time of one pass."""
        layout = candidate.layout
        units = costs["units"]
        all_passes: _Amount
        last_backward: _Amount
        if layout.pipeline > 1:
            # A pipeline gathers weights before its passes and reduces gradients after them, so no
            # computation overlaps with either transfer.
            scatters = 1
            gathers = 1
            all_passes = 0
            last_backward = 0
        else:
            scatters = candidate.batch_split.passes
            gathers = 1 if candidate.keep_gathered else 2 * scatters
            all_passes = compute * scatters
            last_backward = compute * 2 / 3
        for index, weights in enumerate(self._weight_sets(costs, layout)):
            trained, frozen, shards, replicas, stride = weights
            # FSDP's all-gathers and reduce-scatters.
            moved = (trained + frozen) * self._gathered_ratio * gathers + trained * scatters
            traffic.add_ring(moved, units * (gathers + scatters), shards, stride, all_passes)
            # The all-reduce between replicas, which is a reduce-scatter and an all-gather.
            reduced = 2 * trained / shards
            calls = 2 * units
            traffic.add_ring(reduced, calls, replicas, stride * shards, last_backward)
            if index == 0:  # For the experts, the context ranks are among the replicas already.
                overlap = last_backward if shards == 1 else 0
                traffic.add_ring(reduced, calls, layout.context, layout.tensor, overlap)
            if candidate.offload:
                traffic.seconds[0] += moved / shards / PCIE_BANDWIDTH


class _Traffic:
    """Adds up the time that transfers take. Sizes are in bytes.

    Attributes:
        seconds: For each rank of the pipeline, the time within hosts (row 0) and between them
            (row 1).
    """

    def __init__(self, hardware: Hardware, layout: Layout) -> None:
        self._hardware = hardware
        self._per_host = hardware.devices_per_host
        self._has_several_hosts = layout.ranks > hardware.devices_per_host
        self.seconds = np.zeros((2, layout.pipeline))

    def add_ring(
        self, size: _PerRank, calls: _PerRank, ranks: int, stride: int, overlap: _Amount = 0
    ) -> None:
        """Adds all-gathers or reduce-scatters among `ranks` ranks that are `stride` apart.

        The transfers run concurrently with `overlap` seconds of computation, which hides part of
        their time. Each of the ranks on a host has its own network card, so their bandwidths to
        other hosts add up.
        """
        if ranks == 1:
            return
        crosses_hosts = self._crosses_hosts(ranks * stride)
        cards = min(ranks, self._per_host // stride)
        bandwidth = self._bandwidth(crosses_hosts, cards)
        time = (ranks - 1) * (size / ranks / bandwidth + calls * HOP_SECONDS)
        self.seconds[int(crosses_hosts)] += time - np.minimum(overlap, time * MAX_OVERLAP)

    def add_all_to_all(self, size: _PerRank, calls: _PerRank, ranks: int) -> None:
        """Adds all-to-all exchanges among `ranks` neighbouring ranks."""
        if ranks == 1:
            return
        crosses_hosts = self._crosses_hosts(ranks)
        time = size * (ranks - 1) / ranks / self._bandwidth(crosses_hosts) + calls * HOP_SECONDS
        self.seconds[int(crosses_hosts)] += time

    def add_point_to_point(self, size: _PerRank) -> None:
        """Adds sends between stages, which are taken to cross hosts if there are several."""
        crosses_hosts = self._has_several_hosts
        self.seconds[int(crosses_hosts)] += size / self._bandwidth(crosses_hosts)

    def _crosses_hosts(self, span: int) -> bool:
        """Returns whether process groups that each span `span` consecutive ranks cross hosts."""
        return self._has_several_hosts and self._per_host % span > 0

    def _bandwidth(self, crosses_hosts: bool, cards: int = 1) -> float:
        within_host = self._hardware.within_host
        if not crosses_hosts:
            return within_host
        return min(within_host, self._hardware.between_hosts * max(1, cards))


def _uses_fsdp(candidate: Candidate) -> bool:
    return candidate.layout.shard > 1 or candidate.offload


def _pass_parts(recompute: bool) -> list[tuple[str, bool]]:
    """Returns the pieces of work in one pass, each as a pair `(direction, in_block)`.

    With `recompute`, the forward work within blocks is listed twice.
    """
    parts = [("forward", True), ("forward", False), ("backward", True), ("backward", False)]
    if recompute:
        parts.append(("forward", True))
    return parts


def _passes_in_flight(schedule: PipelineSchedule, passes: int) -> _PerRank:
    """Returns, for each pipeline rank, the most passes whose activations it holds at once.

    The unit is one pass through all of the rank's stages, so the result may be a fraction.
    """
    ranks = schedule.ranks
    stages_per_rank = schedule.per_rank
    rank = np.arange(ranks, dtype=np.float64)
    in_flight: _Amount
    if schedule.name == "1f1b":
        in_flight = ranks - rank
    elif schedule.name == "interleaved_1f1b":
        in_flight = ((stages_per_rank - 1) * ranks + 2 * (ranks - 1 - rank) + 1) / stages_per_rank
    elif schedule.name in ("gpipe", "looped_bfs"):
        in_flight = passes
    else:
        in_flight = ranks + 0.5
    return np.minimum(in_flight, passes)


def _idle_passes(schedule: PipelineSchedule, passes: int) -> float:
    """Returns the pipeline's bubble: how long a rank waits in a step, in units of one pass."""
    filling = (schedule.ranks - 1) / schedule.per_rank
    if schedule.defers_weights:
        filling *= 2 / 3
    # If there are too few passes to fill the pipeline, the ranks also wait while a pass goes
    # through the other ranks' stages.
    unfilled = schedule.ranks - passes + (passes - 1) / schedule.per_rank
    return max(filling, unfilled)
