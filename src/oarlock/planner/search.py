"""Searches for the fastest layouts that fit in memory.

`list_candidates` lists the ways to lay a run out on some devices. `LayoutSearch` sorts them by the
cost model's time, and has the engine confirm each one that is to be shown.
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from oarlock.data.batch_split import BatchSplit
from oarlock.data.loader import MicroBatch
from oarlock.distributed.layout import Layout
from oarlock.engine.building.batching import make_batch_split
from oarlock.engine.building.model import ParallelModel
from oarlock.engine.building.settings_checks import check_settings
from oarlock.errors import InputError, OarlockError
from oarlock.parallel import expert_parallel
from oarlock.parallel.pipeline.schedules import PipelineSchedule
from oarlock.parallel.splitting.trial import SplitPlan
from oarlock.planner.cost_model import Candidate, CostModel, Recompute
from oarlock.planner.dry_run import DryRun, DryRunResult
from oarlock.planner.dry_run_trainer import DryRunTrainer
from oarlock.settings import Settings, schema

# The axes that split the model, and that a model may therefore be unable to take.
_MODEL_AXES = ("tensor", "pipeline", "context", "expert")
_MAX_CONTEXT_DEGREE = 64
_MAX_PIPELINE_DEGREE = 64
_MIN_SPLIT_SHARE = 0.9
# The schedules that are tried beside the one in the settings.
_1F1B = schema.PipelineConfig(schedule="1f1b")
_INTERLEAVED_1F1B = schema.PipelineConfig(schedule="interleaved_1f1b")

_MAX_SHOWN = 6
# At most this many of the layouts that are shown may be alike. Layouts are alike if they have the
# same degrees on `_MODEL_AXES`, and either all or none of them are sharded.
_MAX_SHOWN_ALIKE = 2
# Once one layout is known to fit, another gets a dry run only if all dry runs together are expected
# to stay below this many operators.
_OPERATOR_BUDGET = 30_000
# The search ends once this many layouts have turned out not to fit or not to work.
_MAX_MISSES = 12
# The cost model's memory may be off by this factor, either way.
MARGIN = 1.15


def candidate_from_settings(settings: Settings, devices: int, group_size: int) -> Candidate:
    """Returns the candidate that the settings describe as they stand."""
    layout = Layout.fit(settings.mesh, devices)
    pipeline = settings.pipeline if layout.pipeline > 1 else schema.PipelineConfig()
    return Candidate(
        layout,
        make_batch_split(settings, layout, group_size),
        PipelineSchedule.from_settings(pipeline, layout.pipeline),
        settings.recompute,
        settings.sharding.keep_gathered,
        settings.sharding.offload,
        cuts=tuple(pipeline.cuts) if pipeline.cuts else None,
    )


def automatic_choices(
    settings: Settings, candidate: Candidate, group_size: int, blocks: int
) -> Iterator[Candidate]:
    """Yields what `auto` may make of a candidate, in the order in which a run would try them."""
    if settings.recompute == "auto":
        candidate = replace(candidate, recomputed=0.0)
    yield candidate
    if settings.batch.micro == "auto":
        for micro in range(candidate.batch_split.largest_pass - 1, 0, -1):
            with contextlib.suppress(InputError):
                split = make_batch_split(settings, candidate.layout, group_size, micro)
                if split.largest_pass < candidate.batch_split.largest_pass:
                    candidate = replace(candidate, batch_split=split)
                    yield candidate
    if settings.recompute == "auto":
        for count in range(1, blocks + 1):
            yield replace(candidate, recomputed=count / blocks)


def tensor_splits(
    model: ParallelModel, sample: MicroBatch, devices: int, devices_per_host: int
) -> dict[int, SplitPlan]:
    """Returns the split for each tensor degree, up to `devices_per_host`, that is worth trying.

    A degree is left out if it splits fewer weights than a smaller one, or has to gather more, as it
    does once there are more ranks than heads.
    """
    splits: dict[int, SplitPlan] = {}
    for degree in _divisors(devices, devices_per_host)[1:]:
        with contextlib.suppress(InputError):
            split = model.find_split(sample, degree, 1)
            first = next(iter(splits.values()), split)
            has_as_much = _split_size(model, split) >= _MIN_SPLIT_SHARE * _split_size(model, first)
            if has_as_much and set(split.gathers or ()) <= set(first.gathers or ()):
                splits[degree] = split
    return splits


def _split_size(model: ParallelModel, split: SplitPlan) -> int:
    return sum(model.parameter_sizes[name].numel for name in split.weights)


def possible_degrees(
    model: ParallelModel, sample: MicroBatch, tensor_degrees: Iterable[int], devices: int
) -> dict[str, list[int]]:
    """Returns, for each axis that splits the model, the numbers of ranks that are worth trying.

    The engine may still refuse a degree.
    """
    module = model.module
    plan = model.plan
    degrees = {axis: [1] for axis in _MODEL_AXES}
    degrees["tensor"] += tensor_degrees
    if plan.chain:
        degrees["pipeline"] = _divisors(devices, min(len(set(plan.chain)), _MAX_PIPELINE_DEGREE))
    if devices > 1:
        with contextlib.suppress(InputError):
            entries = model.find_split(sample, 1, 2).entries.values()
            chunk_pairs = max((entry.length // 2 for entry in entries), default=1)
            degrees["context"] = _divisors(devices, min(max(chunk_pairs, 1), _MAX_CONTEXT_DEGREE))
    expert_counts = [stack.experts for stack in expert_parallel.find_expert_stacks(module).values()]
    if expert_counts:
        degrees["expert"] = [
            degree
            for degree in _divisors(devices)
            if all(count % degree == 0 for count in expert_counts)
        ]
    return degrees


def list_candidates(
    settings: Settings,
    model: ParallelModel,
    degrees: dict[str, list[int]],
    devices: int,
    group_size: int,
    offload: bool,
) -> Iterator[Candidate]:
    """Yields each layout of the devices, with each batch split and each way to save memory."""
    max_stages = max(1, len(set(model.plan.chain)))
    splits_for = functools.cache(functools.partial(_list_splits, settings, group_size, max_stages))
    recompute_options: list[Recompute] = [False, "selective", True]
    if not model.plan.blocks:
        recompute_options = [settings.recompute is True]
    for layout in _list_layouts(degrees, devices):
        can_keep_gathered = (layout.shard > 1 or offload) and layout.pipeline == 1
        keep_options = [False, True] if can_keep_gathered else [settings.sharding.keep_gathered]
        splits = splits_for(layout.data_ranks, layout.pipeline)
        options = itertools.product(splits, recompute_options, keep_options)
        for (split, schedule), recompute, keep_gathered in options:
            yield Candidate(layout, split, schedule, recompute, keep_gathered, offload)


def _list_layouts(degrees: dict[str, list[int]], devices: int) -> Iterator[Layout]:
    """Yields each layout that uses all devices.

    `replicate` and `shard` divide up the ranks that the other axes leave.
    """
    for combination in itertools.product(*degrees.values()):
        axes = dict(zip(degrees, combination, strict=True))
        data_ranks, unused = divmod(devices, axes["tensor"] * axes["pipeline"] * axes["context"])
        ranks_per_stage = devices // axes["pipeline"]
        if data_ranks and not unused and ranks_per_stage % axes["expert"] == 0:
            for shard in _divisors(data_ranks):
                yield Layout(data_ranks // shard, shard, **axes)


def _list_splits(
    settings: Settings, group_size: int, max_stages: int, data_ranks: int, pipeline: int
) -> list[tuple[BatchSplit, PipelineSchedule]]:
    """Returns ways to cut a rank's samples into micro-batches, each with a pipeline schedule.

    The sizes that it tries for a micro-batch are the rank's number of samples, halved again and
    again, and that number's divisors up to 16.
    """
    share = math.ceil(settings.batch.size / data_ranks)
    halves = {math.ceil(share / 2**n) for n in range(share.bit_length() + 1)}
    micro_sizes = sorted(halves.union(_divisors(share, 16)))
    configs = [settings.pipeline, _1F1B, _INTERLEAVED_1F1B] if pipeline > 1 else [_1F1B]
    layout = Layout(data_ranks, pipeline=pipeline)
    # Sizes that give the same number of passes are equivalent, so only one of them is kept.
    by_passes = {}
    for config, micro in itertools.product(configs, micro_sizes):
        batch = settings.batch.model_copy(update={"micro": micro})
        changed = settings.model_copy(update={"batch": batch, "pipeline": config})
        with contextlib.suppress(InputError):
            split = make_batch_split(changed, layout, group_size)
            schedule = PipelineSchedule.from_settings(config, pipeline)
            if len(schedule.owners) <= max_stages:
                by_passes[split.passes, schedule] = (split, schedule)
    return list(by_passes.values())


def _divisors(number: int, limit: int | None = None) -> list[int]:
    largest = min(number, limit or number)
    return [n for n in range(1, largest + 1) if number % n == 0]


def overrides_for(candidate: Candidate, settings: Settings) -> list[str]:
    """Returns the `key=value` overrides that turn the settings into the candidate.

    They always give `batch.micro` and each mesh axis above 1, and with a `ds_config` also
    `batch.size`. Other settings are given only if they have to change.
    """
    changes: dict[str, object] = {
        f"mesh.{axis}": degree
        for axis, degree in vars(candidate.layout).items()
        if degree > 1 or getattr(settings.mesh, axis) not in (None, 1)
    }
    if settings.ds_config is not None:  # Its batch size may follow the number of data ranks.
        changes["batch.size"] = settings.batch.size
    changes["batch.micro"] = candidate.batch_split.micro
    new_and_old: dict[str, tuple[object, object]] = {
        "recompute": (candidate.recompute, settings.recompute),
        "sharding.keep_gathered": (candidate.keep_gathered, settings.sharding.keep_gathered),
        "sharding.offload": (candidate.offload, settings.sharding.offload),
        "pipeline.cuts": (None, settings.pipeline.cuts),
    }
    if candidate.layout.pipeline > 1:
        new_and_old["pipeline.schedule"] = (candidate.schedule.name, settings.pipeline.schedule)
        if settings.pipeline.stages_per_rank not in (None, candidate.schedule.per_rank):
            changes["pipeline.stages_per_rank"] = None
    changes |= {key: new for key, (new, old) in new_and_old.items() if new != old}
    return [f"{key}={_as_yaml(value)}" for key, value in changes.items()]


def _as_yaml(value: object) -> str:
    return "null" if value is None else str(value).lower()


@dataclass
class RankedLayout:
    """A candidate that fits in memory, and that the engine has accepted."""

    candidate: Candidate
    overrides: list[str]
    peak_memory: float
    dry_run: DryRunResult | None
    """If this is None, the layout was only built, and `peak_memory` is the cost model's."""


class LayoutSearch:
    """Picks the fastest candidates that fit, and that the engine accepts.

    Args:
        settings: The user's settings.
        reload: Loads the settings again with more overrides, just as the user would get them.
        dry_run: Builds and steps the candidates that are to be shown.
        cost_model: Estimates all the candidates.
        memory_limit: The usable bytes of one device.

    Attributes:
        layouts: The layouts that were picked, the fastest first.
        refusals: The engine's error for each override, or list of overrides, that it refused.
        least_memory: The least memory that any candidate needs, or None if there has been none.
    """

    def __init__(
        self,
        settings: Settings,
        reload: Callable[[list[str]], Settings],
        dry_run: DryRun,
        cost_model: CostModel,
        memory_limit: float,
    ) -> None:
        self._settings = settings
        self._reload = reload
        self._dry_run = dry_run
        self._cost_model = cost_model
        self.memory_limit = memory_limit
        self.layouts: list[RankedLayout] = []
        self.refusals: dict[str, str] = {}
        self.least_memory: float | None = None
        # The ratio of a dry run's peak memory to the cost model's estimate, for each family of
        # similar candidates. Later estimates in that family are multiplied by it.
        self._corrections: dict[Hashable, float] = {}
        self._refused_structures: set[Hashable] = set()
        self._misses = 0
        self._operators_of_last_dry_run = 0

    def search(self, candidates: Iterable[Candidate]) -> None:
        """Adds the fastest of the candidates to `layouts`, with each layout only once."""
        estimates = []
        for candidate in candidates:
            memory = self._cost_model.peak_memory(candidate)
            self.least_memory = min(self.least_memory or memory, memory)
            if memory <= self.memory_limit * MARGIN:
                estimates.append((self._cost_model.step_time(candidate).total, memory, candidate))
        # Of two that are as fast, the one that needs less memory comes first.
        estimates.sort(key=lambda estimate: estimate[:2])
        self._misses = 0
        shown_alike: collections.Counter[Hashable] = collections.Counter()
        for _, memory, candidate in estimates:
            if len(self.layouts) == _MAX_SHOWN or self._misses >= _MAX_MISSES:
                break
            layout = candidate.layout
            kind = (_model_degrees(layout), layout.shard > 1)
            is_shown = any(shown.candidate.layout == layout for shown in self.layouts)
            if is_shown or shown_alike[kind] >= _MAX_SHOWN_ALIKE:
                continue
            confirmed = self._confirm(candidate, memory)
            if confirmed:
                self.layouts.append(confirmed)
                shown_alike[kind] += 1

    def _confirm(self, candidate: Candidate, estimate: float) -> RankedLayout | None:
        """Has the engine try a candidate. Returns None if it is refused or does not fit.

        While `_OPERATOR_BUDGET` lasts, the candidate gets a dry run. After that the engine only
        builds the layout, and the memory is the cost model's `estimate`, corrected.
        """
        layout = candidate.layout
        structure = (_model_degrees(layout), candidate.schedule)
        has_refused_degree = any(_override(layout, axis) in self.refusals for axis in _MODEL_AXES)
        if structure in self._refused_structures or has_refused_degree:
            return None
        expected_operators = self._dry_run.operators + self._operators_of_last_dry_run
        gets_dry_run = not self.layouts or expected_operators < _OPERATOR_BUDGET
        family = (layout.pipeline > 1, layout.shard > 1, candidate.recompute, candidate.offload)
        correction = self._corrections.get(family)
        corrected = estimate * (correction or 1)
        if not gets_dry_run:
            # Nothing will check the estimate, so it has to fit with room to spare.
            margin = MARGIN
        elif correction:
            margin = 1.0
        else:
            margin = 1 / MARGIN  # The estimate may be too high, which the dry run would show.
        if corrected * margin > self.memory_limit:
            return None

        overrides = overrides_for(candidate, self._settings)
        try:
            settings = self._reload(overrides)
            check_settings(settings, layout.ranks)
            if not gets_dry_run:
                self._try_axes(settings, layout, _MODEL_AXES)
                return RankedLayout(candidate, overrides, corrected, None)
            with self._dry_run.build(settings, layout.ranks) as trainers:
                result = self._step(trainers)
                self._operators_of_last_dry_run = sum(t.tracker.operators for t in trainers)
        except OarlockError as error:
            self._refused_structures.add(structure)
            self._record_refusal(layout, overrides, error)
            return None
        self._corrections[family] = result.peak / estimate
        if result.peak > self.memory_limit:
            self._misses += 1
            return None
        return RankedLayout(candidate, overrides, result.peak, result)

    def _step(self, trainers: list[DryRunTrainer]) -> DryRunResult:
        """Takes a step of a dry run, and raises an `InputError` if the user's code fails in it."""
        result = self._dry_run.step(trainers)
        if result.failure:
            raise InputError(f"A step fails: {result.failure}.")
        return result

    def _try_axes(self, settings: Settings, layout: Layout, axes: Sequence[str]) -> None:
        """Builds the model with only these axes of the layout, and raises if the engine refuses.

        `replicate` and `shard` are left out, because they work with any model, and take long to set
        up.
        """
        mesh = schema.MeshConfig(**{axis: getattr(layout, axis) for axis in axes})
        batch = settings.batch.model_copy(update={"micro": None if mesh.pipeline > 1 else 2})
        # Batch norm must not refuse these passes, which are not those of the layout.
        per_pass = {"layout_independent": False, "batch_norm": schema.BatchNormConfig()}
        reduced = settings.model_copy(update={"mesh": mesh, "batch": batch, **per_pass})
        with self._dry_run.build(reduced, Layout.ranks_needed(mesh), only_first=True):
            pass

    def _record_refusal(self, layout: Layout, overrides: list[str], error: OarlockError) -> None:
        """Adds the engine's refusal of a layout to `refusals`, under a single axis if possible.

        It tries each of the layout's axes alone. If the engine refuses one, such as
        `mesh.tensor=8`, no later candidate with that degree is tried.
        """
        settings = self._settings.model_copy(update={"pipeline": schema.PipelineConfig()})
        for axis in _MODEL_AXES:
            if getattr(layout, axis) == 1:
                continue
            try:
                self._try_axes(settings, layout, [axis])
            except OarlockError as axis_error:
                self.refusals[_override(layout, axis)] = str(axis_error)
                return
        self._misses += 1
        self.refusals[" ".join(overrides)] = str(error)


def _model_degrees(layout: Layout) -> tuple[int, ...]:
    return tuple(getattr(layout, axis) for axis in _MODEL_AXES)


def _override(layout: Layout, axis: str) -> str:
    return f"mesh.{axis}={getattr(layout, axis)}"
