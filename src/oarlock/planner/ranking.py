"""Ranks layouts by the formulas, and has the engine confirm those that are shown."""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from oarlock.engine.building.checks import check_settings
from oarlock.errors import InputError, OarlockError
from oarlock.mesh import Layout
from oarlock.planner.choices import overrides_for
from oarlock.planner.formulas import Choice, Formulas, Seconds
from oarlock.planner.rehearsal import Rank, Rehearsal, Rehearser
from oarlock.settings import Settings, schema

_SHOWN, _SHOWN_OF_A_KIND = 6, 2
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
        timed, self._misses = [], 0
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
        mesh = schema.Mesh(**{axis: getattr(layout, axis) for axis in axes})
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
        plain = self.settings.model_copy(update={"pipeline": schema.Pipeline()})
        for axis in (axis for axis in _AXES if getattr(layout, axis) > 1):
            try:
                self._try_axes(plain, layout, [axis])
            except OarlockError as own:
                self.refusals[f"mesh.{axis}={getattr(layout, axis)}"] = str(own)
                return
        self._misses += 1
        self.refusals[" ".join(overrides)] = str(error)
