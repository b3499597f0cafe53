"""Lists the ways to lay a run out on some devices, and writes one as overrides.

Ranks layouts by the formulas, and has the engine confirm those that are shown.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from oarlock.distributed.collectives import GroupInfo
from oarlock.distributed.layout import Layout
from oarlock.engine.building.datasets import make_batch_split
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.building.settings_checks import check_settings
from oarlock.errors import InputError, OarlockError
from oarlock.parallel import context_parallel, expert_parallel, tensor_parallel
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.planner.cost_model import Choice, Formulas, Seconds
from oarlock.planner.dry_run import Rank, Rehearsal, Rehearser
from oarlock.settings import Settings, schema

_SCHEDULES = (
    schema.PipelineConfig(schedule="1f1b"),
    schema.PipelineConfig(schedule="interleaved_1f1b"),
)
_MOST_CONTEXT_RANKS = 64
_MOST_STAGES = 64


def _divisors(number: int, most: int | None = None) -> list[int]:
    return [n for n in range(1, min(number, most or number) + 1) if number % n == 0]


def as_set(settings: Settings, devices: int, group: int) -> Choice:
    layout = Layout.fit(settings.mesh, devices)
    sharding = settings.sharding
    given = settings.pipeline if layout.pipeline > 1 else schema.PipelineConfig()
    return Choice(
        layout,
        make_batch_split(settings, layout, group),
        PipelineSchedule.from_settings(given, layout.pipeline),
        *(settings.recompute, sharding.keep_gathered, sharding.offload),
        cuts=tuple(given.cuts) if given.cuts else None,
    )


def degrees_served(
    model: ParallelModel, batch: Any, settings: Settings, devices: int, per_host: int
) -> dict[str, list[int]]:
    """Those that a look at the model does not rule out. The engine has the last word."""
    module = model.module
    plan = model.plan
    found = {axis: [1] for axis in ("tensor", "pipeline", "context", "expert")}
    if plan.columns or plan.rows or plan.vocabulary:
        with contextlib.suppress(InputError):
            degrees = _divisors(devices, per_host)[1:]
            found["tensor"] += [
                n for n in degrees if not tensor_parallel.why_indivisible(module, plan, n)
            ]
    if plan.chain and not settings.companions:
        found["pipeline"] = _divisors(devices, min(len(set(plan.chain)), _MOST_STAGES))
    fields = plan.sequence_fields, settings.plan.sequence_fields or []
    for degree in _divisors(devices, _MOST_CONTEXT_RANKS)[1:]:
        with contextlib.suppress(InputError):
            context_parallel.check_context_parallel(module, batch, *fields, GroupInfo(degree))
            found["context"].append(degree)
    if counts := [layer.count for layer in expert_parallel.find_moe_layers(module).values()]:
        found["expert"] = [n for n in _divisors(devices) if not any(c % n for c in counts)]
    return found


def _layouts(degrees: dict[str, list[int]], devices: int) -> Iterator[Layout]:
    for chosen in itertools.product(*degrees.values()):
        axes = dict(zip(degrees, chosen, strict=True))
        data, spare = divmod(devices, axes["tensor"] * axes["pipeline"] * axes["context"])
        if data and not spare and devices // axes["pipeline"] % axes["expert"] == 0:
            yield from (Layout(data // shard, shard, **axes) for shard in _divisors(data))


def choices(
    settings: Settings,
    model: ParallelModel,
    degrees: dict[str, list[int]],
    devices: int,
    group: int,
    offload: bool,
) -> Iterator[Choice]:
    @functools.cache
    def cuttings(data_ranks: int, pipeline: int) -> list[tuple[Any, PipelineSchedule]]:
        share = -(-settings.batch.size // data_ranks)
        found = {}
        sizes = {-(-share // 2**n) for n in range(share.bit_length() + 1)} | {*_divisors(share, 16)}
        pipelines = [settings.pipeline, *_SCHEDULES]
        for given, micro in itertools.product(
            pipelines if pipeline > 1 else pipelines[1:2], sorted(sizes)
        ):
            batch = settings.batch.model_copy(update={"micro": micro})
            changed = settings.model_copy(update={"batch": batch, "pipeline": given})
            with contextlib.suppress(InputError):
                shares = make_batch_split(changed, Layout(data_ranks, pipeline=pipeline), group)
                schedule = PipelineSchedule.from_settings(given, pipeline)
                if len(schedule.owners) <= max(1, len(set(model.plan.chain))):
                    found[shares.passes, schedule] = shares, schedule
        return list(found.values())

    recomputing = [False, True] if model.plan.blocks else [settings.recompute]
    for layout in _layouts(degrees, devices):
        may_keep = (layout.shard > 1 or offload) and layout.pipeline == 1
        keeping = [False, True] if may_keep else [settings.sharding.keep_gathered]
        ways = cuttings(layout.data_ranks, layout.pipeline)
        for (shares, schedule), recompute, keep in itertools.product(ways, recomputing, keeping):
            yield Choice(layout, shares, schedule, recompute, keep, offload)


def overrides_for(choice: Choice, settings: Settings) -> list[str]:
    """The layout in full, and whatever else differs from the settings."""
    changes: dict[str, object] = {
        f"mesh.{axis}": degree
        for axis, degree in vars(choice.layout).items()
        if degree > 1 or getattr(settings.mesh, axis) not in (None, 1)
    }
    if settings.ds_config is not None:  # Its batch may follow the number of data ranks.
        changes["batch.size"] = settings.batch.size
    changes["batch.micro"] = choice.shares.micro
    others: dict[str, tuple[object, object]] = {
        "recompute": (choice.recompute, settings.recompute),
        "sharding.keep_gathered": (choice.keep_gathered, settings.sharding.keep_gathered),
        "sharding.offload": (choice.offload, settings.sharding.offload),
        "pipeline.cuts": (None, settings.pipeline.cuts),
    }
    if choice.layout.pipeline > 1:
        given = settings.pipeline
        schedule = choice.schedule
        others["pipeline.schedule"] = schedule.name, given.schedule
        if given.stages_per_rank not in (None, schedule.per_rank):
            changes["pipeline.stages_per_rank"] = None
    changes |= {key: new for key, (new, old) in others.items() if new != old}
    return [
        f"{key}={'null' if value is None else str(value).lower()}" for key, value in changes.items()
    ]


_SHOWN = 6
_SHOWN_OF_A_KIND = 2
# Once one layout is found to fit, more are rehearsed only within this many operators in all.
_OPERATORS = 30_000
_MOST_MISSES = 12
# The formulas may be this far off, either way.
_DOUBT = 1.15
_AXES = ("tensor", "pipeline", "context", "expert")


@dataclass
class Entry:
    choice: Choice
    overrides: list[str]
    seconds: Seconds
    memory: float
    rehearsal: Rehearsal | None
    """Without one, the engine has accepted the layout, and the memory is the formulas'."""


def _kind(choice: Choice) -> tuple[Any, ...]:
    return *(getattr(choice.layout, axis) for axis in _AXES), choice.layout.shard > 1


@dataclass
class Ranking:
    settings: Settings
    reload: Callable[[list[str]], Settings]
    """The settings with more overrides, as the user would get them."""
    rehearser: Rehearser
    formulas: Formulas
    limit: float
    entries: list[Entry] = field(default_factory=list)
    refusals: dict[str, str] = field(default_factory=dict)
    """By the override that the engine refused."""
    considered: int = 0
    least_memory: float | None = None

    def __post_init__(self) -> None:
        self._corrections: dict[Any, float] = {}
        self._refused: set[Any] = set()
        self._misses = self._cost = 0
        self._stepped_degrees = {1}
        """Of the tensor axis."""

    def fill(self, choices: Iterable[Choice]) -> None:
        timed = []
        self._misses = 0
        for choice in choices:
            self.considered += 1
            memory = self.formulas.memory(choice)
            self.least_memory = min(self.least_memory or memory, memory)
            if memory <= self.limit * _DOUBT:
                timed.append((self.formulas.seconds(choice), memory, choice))
        kinds = collections.Counter[Any]()
        # Of two that are as fast, the one that needs less.
        for seconds, memory, choice in sorted(timed, key=lambda t: (t[0].total, t[1])):
            if len(self.entries) == _SHOWN or self._misses >= _MOST_MISSES:
                break
            is_new = all(entry.choice.layout != choice.layout for entry in self.entries)
            is_wanted = is_new and kinds[_kind(choice)] < _SHOWN_OF_A_KIND
            if is_wanted and (entry := self._confirmed(choice, seconds, memory)):
                self.entries.append(entry)
                kinds[_kind(choice)] += 1

    def _confirmed(self, choice: Choice, seconds: Seconds, memory: float) -> Entry | None:
        layout = choice.layout
        family = layout.pipeline > 1, layout.shard > 1, choice.recompute, choice.offload
        structure = *_kind(choice)[:-1], choice.schedule
        degrees = {f"mesh.{axis}={getattr(layout, axis)}" for axis in _AXES}
        if structure in self._refused or degrees & self.refusals.keys():
            return None
        is_rehearsed = not self.entries or self.rehearser.operators + self._cost < _OPERATORS
        correction = self._corrections.get(family)
        doubt = 1.0 if correction else 1 / _DOUBT
        if memory * (correction or 1) * (doubt if is_rehearsed else _DOUBT) > self.limit:
            return None
        overrides = overrides_for(choice, self.settings)
        try:
            settings = self.reload(overrides)
            check_settings(settings, layout.ranks)
            if not is_rehearsed:
                self._try_axes(settings, layout, _AXES)
                return Entry(choice, overrides, seconds, memory * (correction or 1), None)
            with self.rehearser.built(settings, layout.ranks) as ranks:
                rehearsal = self._stepped(ranks)
                self._cost = sum(rank.ledger.operators for rank in ranks)
        except OarlockError as error:
            self._refused.add(structure)
            self._blame(layout, overrides, error)
            return None
        peak = max(part.peak for part in rehearsal.memory)
        self._corrections[family] = peak / memory
        if peak > self.limit:
            self._misses += 1
            return None
        return Entry(choice, overrides, seconds, peak, rehearsal)

    def _stepped(self, ranks: list[Rank], only_one_pass: bool = False) -> Rehearsal:
        rehearsal = self.rehearser.step(ranks, only_one_pass)
        if rehearsal.failure:
            raise InputError(f"A step fails: {rehearsal.failure}.")
        self._stepped_degrees.add(ranks[0].mesh.layout.tensor)
        return rehearsal

    def _try_axes(self, settings: Settings, layout: Layout, axes: Sequence[str]) -> None:
        """Without the data axes, which take any model, and take long to set up."""
        mesh = schema.MeshConfig(**{axis: getattr(layout, axis) for axis in axes})
        batch = settings.batch.model_copy(update={"micro": None if mesh.pipeline > 1 else 2})
        smaller = settings.model_copy(update={"mesh": mesh, "batch": batch})
        with self.rehearser.built(smaller, Layout.ranks_needed(mesh), only_first=True) as ranks:
            models = ranks[0].model, *ranks[0].companions.models.values()
            is_sure = mesh.tensor in self._stepped_degrees or all(m.plan.was_tried for m in models)
            if not is_sure and mesh.pipeline == 1:
                self._stepped(ranks, only_one_pass=True)
        if not is_sure and mesh.pipeline > 1:
            self._try_axes(settings, layout, ["tensor"])

    def _blame(self, layout: Layout, overrides: list[str], error: OarlockError) -> None:
        """An axis that the engine refuses alone is not tried again."""
        plain = self.settings.model_copy(update={"pipeline": schema.PipelineConfig()})
        for axis in (axis for axis in _AXES if getattr(layout, axis) > 1):
            try:
                self._try_axes(plain, layout, [axis])
            except OarlockError as own:
                self.refusals[f"mesh.{axis}={getattr(layout, axis)}"] = str(own)
                return
        self._misses += 1
        self.refusals[" ".join(overrides)] = str(error)
