"""A layout's step time and memory, from the profile. Quick enough to try thousands."""

import functools
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from oarlock.data.batch_split import BatchSplit
from oarlock.distributed.layout import Layout
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.parallel.pipeline.stages import partition_chain
from oarlock.planner.hardware import HIDDEN_SHARE, HOP_SECONDS, LAUNCH_SECONDS, PCIE, Hardware
from oarlock.planner.profile import Profile
from oarlock.settings import Settings

# A figure for each place in the pipeline.
Figures = dict[str, Any]
# Operators that the engine adds for each pass of a layer, block or stage that communicates.
_CALLS_TO_SEND = 20
_FLOPS = ("forward inside", "forward outside", "backward inside", "backward outside")


@dataclass(frozen=True)
class Choice:
    """All that the planner may choose. None of it changes the result of a run."""

    layout: Layout
    shares: BatchSplit
    schedule: PipelineSchedule
    recompute: bool
    keep_gathered: bool
    offload: bool
    cuts: tuple[str, ...] | None = None


class Seconds(NamedTuple):
    """Of a step, on the slowest rank. Traffic counts as far as computation does not hide it."""

    compute: float
    within_hosts: float
    between_hosts: float
    bubble: float

    @property
    def total(self) -> float:
        return sum(self)


def _in_flight(schedule: PipelineSchedule, passes: int) -> Any:
    """How many passes through all its stages a rank holds at most."""
    ranks = schedule.ranks
    per_rank = schedule.per_rank
    place = np.arange(schedule.ranks)
    ahead: Any = {
        "1f1b": ranks - place,
        "interleaved_1f1b": ((per_rank - 1) * ranks + 2 * (ranks - 1 - place) + 1) / per_rank,
        "gpipe": passes,
        "looped_bfs": passes,
    }.get(schedule.name, ranks + 0.5)
    return np.minimum(ahead, passes)


def _idle_passes(schedule: PipelineSchedule, passes: int) -> float:
    """How long a rank waits. With too few passes, one has to go through all stages alone."""
    filling = (schedule.ranks - 1) / schedule.per_rank * (2 / 3 if schedule.defers_weights else 1)
    return max(filling, schedule.ranks - passes + (passes - 1) / schedule.per_rank)


class Formulas:
    def __init__(self, profile: Profile, plan: Any, settings: Settings, hardware: Hardware) -> None:
        self._profile = profile
        self._plan = plan
        self._hardware = hardware
        is_half = (
            settings.precision in ("bf16", "fp16") and settings.sharding.gather_in == "compute"
        )
        self._gathered_ratio = 0.5 if is_half else 1
        self._figures = functools.cache(self._add_up)

    def _add_up(
        self, schedule: PipelineSchedule, cuts: tuple[str, ...] | None, recompute: bool
    ) -> Figures:
        links = self._profile.links
        owners = schedule.owners
        spans = [range(len(links))]
        if schedule.ranks > 1:
            work = [*_FLOPS, *["forward inside"] * recompute]
            costs = [
                sum(n for kind in work for key, n in link.items() if key.startswith(kind))
                for link in links
            ]
            spans = partition_chain(
                self._plan.chain, costs, len(owners), list(cuts) if cuts else None, ()
            )
        figures: Figures = defaultdict(lambda: np.zeros(schedule.ranks))
        for place in range(schedule.ranks):
            mine = [span for span, owner in zip(spans, owners, strict=False) if owner == place]
            held = {link for span in mine for link in span}
            units = Counter[str]()
            for link in held:
                for name, amount in links[link].items():
                    figures[name][place] += amount
            figures["stages"][place] = len(mine)
            figures["handed on"][place] = sum(links[max(0, s[0] - 1)]["output"] for s in mine)
            for weight in self._profile.weights:
                if not weight.links or weight.links & held:
                    kind = "trained" if weight.is_trained else "frozen"
                    figures[f"{kind} {weight.axis}"][place] += weight.size
                    units[weight.unit] += weight.size
            total = max(1, units.total())
            figures["root share"][place] = units.pop("", 0) / total
            figures["unit share"][place] = max(units.values(), default=0) / total
            figures["units"][place] = len(units) + 1
        return figures

    def _split(self, figures: Any, what: str, where: str, layout: Layout) -> Any:
        """What is left of it on one tensor rank."""
        is_shared = self._plan.sequence_parallel and where == "inside" and what != "fixed"
        whole = figures[f"{what} {where} whole"] / (layout.tensor if is_shared else 1)
        return whole + figures[f"{what} {where} split"] / layout.tensor

    def _weights(self, figures: Figures, layout: Layout) -> list[tuple[Any, Any, int, int, int]]:
        """Trained and frozen bytes before sharding, shards, replicas, and the shards' stride."""
        dense = [
            figures[f"{kind} none"] + figures[f"{kind} tensor"] / layout.tensor
            for kind in ("trained", "frozen")
        ]
        spread = [figures[f"{kind} expert"] / layout.expert for kind in ("trained", "frozen")]
        inner = layout.context * layout.tensor
        if layout.expert == 1:
            return [
                (dense[0] + spread[0], dense[1] + spread[1], layout.shard, layout.replicate, inner)
            ]
        return [
            (dense[0], dense[1], layout.shard, layout.replicate, inner),
            (spread[0], spread[1], layout.expert_shard, layout.expert_replicate, layout.expert),
        ]

    def memory(self, choice: Choice) -> float:
        """On the rank with most."""
        profile = self._profile
        layout = choice.layout
        ratio = self._gathered_ratio
        figures = self._figures(choice.schedule, choice.cuts, choice.recompute)
        standing = profile.standing
        held: Any = standing["whole"] + standing["tables"] / layout.table
        held += standing["companions"] / layout.shard * (not choice.offload)
        is_sharded = layout.shard > 1 or choice.offload
        for trained, frozen, shards, _, _ in self._weights(figures, layout):
            if not choice.offload or self._hardware.is_cpu:
                held += (trained * (2 + profile.state_ratio) + frozen) / shards
            if is_sharded:
                root = figures["root share"]
                unit = figures["unit share"]
                is_kept = choice.keep_gathered or layout.pipeline > 1
                held += (trained + frozen) * ratio * (1 + unit if is_kept else root + 2 * unit)
                held += trained * (1 + unit if layout.pipeline > 1 else root + unit * (1 + ratio))
        samples = choice.shares.largest_pass / layout.context
        # Weights that are gathered in 16 bits need no copies in 16 bits.
        copies = not (is_sharded and ratio < 1)

        def kept(figures: Any, where: str) -> Any:
            fixed = self._split(figures, "fixed", where, layout) * copies
            return self._split(figures, "kept", where, layout) * samples + fixed

        each = kept(figures, "outside")
        once = profile.working * samples / layout.tensor**0.5
        if choice.recompute:
            each += (
                figures["block inputs"]
                * samples
                / (layout.tensor if self._plan.sequence_parallel else 1)
            )
            once += kept(profile.largest_block, "inside")
        else:
            whole_keys = figures["keys"] * choice.shares.largest_pass / layout.tensor
            each += kept(figures, "inside") + whole_keys * (layout.context > 1)
        return float(np.max(held + each * _in_flight(choice.schedule, choice.shares.passes) + once))

    def seconds(self, choice: Choice) -> Seconds:
        figures = self._figures(choice.schedule, choice.cuts, choice.recompute)
        passes = choice.shares.passes
        compute = self._compute(choice, figures)
        traffic = _Traffic(self._hardware, choice.layout)
        self._send_activations(choice, figures, traffic)
        bubble = np.max(compute + traffic.seconds.sum(0)) * _idle_passes(choice.schedule, passes)
        traffic.seconds *= passes
        self._send_weights(choice, figures, traffic, compute)
        place = np.argmax(compute * passes + traffic.seconds.sum(0))
        within, between = traffic.seconds[:, place].tolist()
        return Seconds(float(compute[place] * passes), within, between, float(bubble))

    def _compute(self, choice: Choice, figures: Figures) -> Any:
        """Of one pass: the device's arithmetic, beside the host's starting of operators."""
        hardware = self._hardware
        layout = choice.layout
        parts = list(itertools.product(("forward", "backward"), ("inside", "outside")))
        parts += [("forward", "inside")] * choice.recompute
        flops = sum(self._split(figures, half, where, layout) for half, where in parts)
        flops *= choice.shares.largest_pass / layout.context
        calls = sum(figures[f"{half} calls {where} whole"] for half, where in parts)
        splitting = {"joined calls": layout.tensor, "keys calls": layout.context}
        splitting |= {"dispatched calls": layout.expert, "stages": layout.pipeline}
        splitting |= {"units": layout.shard + choice.offload}
        calls += _CALLS_TO_SEND * sum(figures[n] for n, ranks in splitting.items() if ranks > 1)
        times = flops / (hardware.flops * hardware.efficiency), calls * LAUNCH_SECONDS
        return sum(times) - np.minimum(*times) * HIDDEN_SHARE

    def _send_activations(self, choice: Choice, figures: Figures, traffic: "_Traffic") -> None:
        """In one pass. Nothing hides it."""
        layout = choice.layout
        rounds = 2 + choice.recompute
        samples = choice.shares.largest_pass

        def sent(what: str, times: float, parts: int) -> tuple[Any, Any]:
            return figures[what] * samples * times / parts, figures[f"{what} calls"] * times

        traffic.ring(*sent("joined", rounds, layout.context), layout.tensor, 1)
        traffic.ring(*sent("keys", rounds, layout.tensor), layout.context, layout.tensor)
        inner = layout.context * layout.tensor
        traffic.exchange(*sent("dispatched", 2 * rounds, inner), layout.expert)
        if self._profile.standing["tables"]:
            traffic.exchange(*sent("looked up", 2, layout.context), layout.table)
        if layout.pipeline > 1:
            traffic.hand_on(sent("handed on", 2, layout.context)[0])

    def _send_weights(
        self, choice: Choice, figures: Figures, traffic: "_Traffic", compute: Any
    ) -> None:
        """In a step. A pipeline gathers before its passes, and sums after them."""
        layout = choice.layout
        units = figures["units"]
        is_piped = choice.layout.pipeline > 1
        scatters = 1 if is_piped else choice.shares.passes
        gathers = 1 if is_piped or choice.keep_gathered else 2 * scatters
        all_passes, last_backward = (0, 0) if is_piped else (compute * scatters, compute * 2 / 3)
        for number, held in enumerate(self._weights(figures, layout)):
            trained, frozen, shards, replicas, stride = held
            moved = (trained + frozen) * self._gathered_ratio * gathers + trained * scatters
            traffic.ring(moved, units * (gathers + scatters), shards, stride, all_passes)
            summed = 2 * trained / shards, 2 * units
            traffic.ring(*summed, replicas, stride * shards, last_backward)
            if number == 0:  # Context ranks are among the replicas of experts.
                traffic.ring(*summed, layout.context, layout.tensor, last_backward * (shards == 1))
            if choice.offload:
                traffic.seconds[0] += moved / shards / PCIE


class _Traffic:
    def __init__(self, hardware: Hardware, layout: Layout) -> None:
        self._hardware = hardware
        self._per_host = hardware.devices_per_host
        self._ranks = layout.ranks
        self.seconds = np.zeros((2, layout.pipeline))
        """Within hosts, and between them."""

    def _crosses(self, span: int) -> bool:
        return self._ranks > self._per_host and self._per_host % span > 0

    def _speed(self, crosses: bool, cards: int = 1) -> float:
        within = self._hardware.within_host
        between = self._hardware.between_hosts
        return min(within, between * max(1, cards)) if crosses else within

    def ring(self, size: Any, calls: Any, ranks: int, stride: int, beside: Any = 0) -> None:
        """Gathers or scatters among ranks `stride` apart, `beside` seconds of computation.

        The ranks of one host use their network cards side by side.
        """
        if ranks > 1:
            crosses = self._crosses(ranks * stride)
            cards = min(ranks, self._per_host // stride)
            time = (ranks - 1) * (size / ranks / self._speed(crosses, cards) + calls * HOP_SECONDS)
            self.seconds[int(crosses)] += time - np.minimum(beside, time * HIDDEN_SHARE)

    def exchange(self, size: Any, calls: Any, ranks: int) -> None:
        """All to all, among neighbours."""
        if ranks > 1:
            crosses = self._crosses(ranks)
            time = size * (ranks - 1) / ranks / self._speed(crosses) + calls * HOP_SECONDS
            self.seconds[int(crosses)] += time

    def hand_on(self, size: Any) -> None:
        crosses = self._ranks > self._per_host
        self.seconds[int(crosses)] += size / self._speed(crosses)
