"""Puts a plan together: it profiles the model, tries the given layout, and searches for others."""

import functools
import math
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import Tensor

from oarlock.engine.building.model import ParallelModel
from oarlock.engine.garbage import collect_garbage_every
from oarlock.errors import InputError, join_names
from oarlock.parallel import expert_parallel
from oarlock.planner import search
from oarlock.planner.cost_model import Candidate, CostModel
from oarlock.planner.dry_run import DryRun, DryRunResult, silence_warnings
from oarlock.planner.dry_run_trainer import DryRunTrainer
from oarlock.planner.hardware import GiB, Hardware, format_bytes
from oarlock.planner.profile import ModelProfiler
from oarlock.planner.result import (
    HardwareSummary,
    LayoutEstimate,
    ParameterCounts,
    PlanResult,
    RankedEstimate,
    RankingResult,
    RateCurve,
    RefusedLayout,
    RunSummary,
)
from oarlock.settings import Settings, load_settings, schema, to_stored_data

# The learning rate is computed at many steps, to find its peak, but fewer points are reported.
_RATE_POINTS_COMPUTED = 2000
_RATE_POINTS_REPORTED = 100
_MAX_SAMPLES_PROFILED = 8


class Planner:
    """Plans the run that a target and its overrides describe, on the given hardware."""

    # `_profile_model` sets these.
    _model: ParallelModel
    _degrees: dict[str, list[int]]

    def __init__(self, target: str, overrides: list[str], hardware: Hardware) -> None:
        self._target = target
        self._overrides = overrides
        self._hardware = hardware
        self._dry_run = DryRun(load_settings(target, overrides), hardware)
        self.settings = self._load_settings([])
        self._group_size = self._dry_run.group_size(self.settings)
        # If the profiled step raises an error, `_failure` describes it, and there is no cost model.
        self._cost_model: CostModel | None = None
        self._failure: str | None = None

    def plan(self, devices: int, ranks_layouts: bool) -> PlanResult:
        """Returns the plan for `devices` devices. With `ranks_layouts`, it lists the best layouts.

        If the engine refuses the layout that the settings give, this raises its `InputError`. With
        `ranks_layouts`, the refusal is instead reported in the plan, under `as_set`.
        """
        # Automatic garbage collection is off, as in a real run. So a tensor that a reference cycle
        # holds stays in memory until after the step.
        with collect_garbage_every(1) as collect_garbage, silence_warnings():
            collect_garbage(0)
            stored_settings = to_stored_data(self.settings)
            summary = self._profile_model(devices)
            as_set: LayoutEstimate | RefusedLayout
            try:
                as_set = self._estimate_given_layout(devices)
            except InputError as error:
                if not ranks_layouts:
                    raise
                as_set = RefusedLayout(refused=str(error))
            ranking = self._rank_layouts(devices) if ranks_layouts else None
        return {
            "estimates": True,
            "settings": stored_settings,
            **summary,
            "as_set": as_set,
            "ranking": ranking,
            "hardware": _summarise_hardware(self._hardware, devices),
            "notes": self._notes(),
        }

    def _load_settings(self, more_overrides: list[str]) -> Settings:
        """Loads the settings, with one batch size: a schedule's largest, or a budget's usual."""
        settings = load_settings(self._target, [*self._overrides, *more_overrides])
        batch = settings.batch
        if batch.varies:
            typical = self._dry_run.batches.data.batch_split.size
            size = max([typical, *(change.size for change in batch.schedule)])
            settings.batch = schema.BatchConfig(size=size, micro=batch.micro)
        return settings

    def _profile_model(self, devices: int) -> RunSummary:
        """Runs one small pass on one rank, to learn all that does not depend on the layout."""
        settings = self.settings
        dry_run = self._dry_run
        with dry_run.build(self._settings_for_profiling(), 1) as (trainer,):
            self._model = trainer.model
            sample = dry_run.batches.for_first_rank(trainer.data.batch_split, 1)[0]
            batch = sample.batch
            trainer.model.inputs.describe(batch)  # Refuses a batch that does not fit `forward`.
            per_host = self._hardware.devices_per_host
            splits = search.tensor_splits(trainer.model, sample, devices, per_host)
            weights = next(iter(splits.values())).weights if splits else {}
            profiler = ModelProfiler(trainer, dry_run.mode, weights, not self._hardware.is_cpu)
            with profiler.record(), trainer.model.batch_norms.watch_calls():
                result = dry_run.step([trainer])
            trainer.model.plan = replace(trainer.model.plan, chain=profiler.chain)
            self._failure = result.failure
            if result.failure is None:
                profile = profiler.summarise(result.memory[0])
                mean_length = functools.partial(dry_run.batches.mean_length, len(sample.positions))
                self._cost_model = CostModel(
                    profile, trainer.model.plan, settings, self._hardware, mean_length
                )
            if settings.meta_device and not settings.init_from:
                dry_run.check_weights_can_be_initialised(trainer)
            self._degrees = search.possible_degrees(trainer.model, sample, splits, devices)
            return _summarise_run(trainer, batch, settings.batch.size)

    def _settings_for_profiling(self) -> Settings:
        batch = self.settings.batch
        size = max(2, min(batch.fixed_micro or batch.size, _MAX_SAMPLES_PROFILED))
        if self._group_size < batch.size:
            size = math.ceil(size / self._group_size) * self._group_size
        changes = {
            "mesh": schema.MeshConfig(),
            "batch": schema.BatchConfig(size=min(size, batch.size)),
            "batch_norm": schema.BatchNormConfig(),
            "sharding": schema.ShardingConfig(),
            "recompute": False,
        }
        return self.settings.model_copy(update=changes)

    def _estimate_given_layout(self, devices: int) -> LayoutEstimate:
        given = search.candidate_from_settings(self.settings, devices, self._group_size)
        choices = search.automatic_choices(self.settings, given, self._group_size, self._blocks)
        *larger, smallest = choices
        limit = self._hardware.usable_memory or math.inf
        estimate = self._cost_model.peak_memory if self._cost_model else lambda candidate: 0
        likely = [each for each in larger if estimate(each) <= limit * search.MARGIN]
        for candidate in [*likely, smallest]:
            result = self._run_dry(candidate)
            if result.peak <= limit:
                break
        self._failure = self._failure or result.failure
        return self._describe_layout(candidate, result, result.peak)

    @property
    def _blocks(self) -> int:
        return max(1, len(self._model.plan.blocks))

    def _run_dry(self, candidate: Candidate) -> DryRunResult:
        """Takes a step under the settings, with the candidate's choices for what is `auto`."""
        settings = self.settings
        if settings.batch.micro == "auto":
            batch = settings.batch.model_copy(update={"micro": candidate.batch_split.micro})
            settings = settings.model_copy(update={"batch": batch})
        with self._dry_run.build(settings, candidate.layout.ranks) as trainers:
            for recomputation in (trainer.model.recomputation for trainer in trainers):
                recomputation.count = round(recomputation.blocks * candidate.recomputed_share)
            return self._dry_run.step(trainers)

    def _describe_layout(
        self, candidate: Candidate, result: DryRunResult | None, peak: float
    ) -> LayoutEstimate:
        """Returns a candidate's entry in the plan. `result` is its dry run, if it has had one."""
        has_failed = bool(result and result.failure)
        memory = None
        if result is not None:
            unknown = {"activations": None, "gathered": None} if has_failed else {}
            memory = [asdict(usage) | unknown for usage in result.memory]
        usable = self._hardware.usable_memory
        fits = peak <= usable if usable else None
        if has_failed and fits:
            fits = None  # The activations are missing from the peak.
        seconds = None
        if self._cost_model is not None:
            time = self._cost_model.step_time(candidate)
            seconds = {**time._asdict(), "step": time.total}
        recompute: bool | str = candidate.recompute
        if recompute == "auto":
            recompute = f"{round(candidate.recomputed * self._blocks)} of {self._blocks} blocks"
        return LayoutEstimate(
            layout=str(candidate.layout),
            mesh=vars(candidate.layout),
            batch=str(candidate.batch_split),
            passes=candidate.batch_split.passes,
            micro=candidate.batch_split.largest_pass,
            recompute=recompute,
            stages=result.stages if result else None,
            memory=memory,
            peak=int(peak),
            fits=fits,
            seconds=seconds,
        )

    def _rank_layouts(self, devices: int) -> RankingResult:
        if self._cost_model is None:
            return RankingResult(layouts=[], why_none="the step could not be followed.", refused={})
        limit = self._hardware.usable_memory or math.inf
        layout_search = search.LayoutSearch(
            self.settings, self._load_settings, self._dry_run, self._cost_model, limit
        )
        # Offloading is tried only if nothing fits without it. On a CPU it would free nothing.
        offload_choices = [False] if self._hardware.is_cpu else [False, True]
        for offload in offload_choices:
            candidates = search.list_candidates(
                self.settings, self._model, self._degrees, devices, self._group_size, offload
            )
            if self._needs_one_pass():
                candidates = (c for c in candidates if c.batch_split.passes == 1)
            layout_search.search(candidates)
            if layout_search.layouts:
                break
        layouts: list[RankedEstimate] = []
        for found in layout_search.layouts:
            estimate = self._describe_layout(found.candidate, found.dry_run, found.peak_memory)
            layouts.append({"overrides": found.overrides, **estimate})
        why_none = None if layouts else self._explain_no_layout(layout_search, devices)
        return RankingResult(layouts=layouts, why_none=why_none, refused=layout_search.refusals)

    def _needs_one_pass(self) -> bool:
        """Returns whether batch norm needs the whole batch, which rules out several passes."""
        settings = self.settings
        norms = self._model.batch_norms
        group = settings.batch_norm.group
        is_whole = settings.layout_independent if group is None else group == settings.batch.size
        is_unknown = self._failure is not None or not norms.is_layout_independent
        has_training_layer = any(layer.training for layer in norms.layers.values())
        return is_whole and (norms.was_called or (is_unknown and has_training_layer))

    def _explain_no_layout(self, layout_search: search.LayoutSearch, devices: int) -> str:
        """Returns why the search has found nothing, and what might help."""
        size = self.settings.batch.size
        least_memory = layout_search.least_memory
        limit = layout_search.memory_limit
        if least_memory is None:
            enough = math.ceil(size / devices) * devices
            cause = f"{devices} devices cannot share {size} samples. Use batch.size={enough}."
        elif least_memory > limit:
            least = format_bytes(least_memory)
            usable = format_bytes(limit)
            cause = f"the smallest needs about {least} on a device, and {usable} is usable."
        elif layout_search.refusals:
            cause = "the engine refuses those that might fit."
        else:
            usable = format_bytes(limit)
            cause = f"those that were tried need more than the {usable} that is usable."
        if self._needs_one_pass() and least_memory is not None:
            cause += " Setting batch_norm.group allows smaller passes."
        return cause

    def _notes(self) -> list[str]:
        """Returns the caveats that apply to this plan."""
        settings = self.settings
        model = self._model
        dry_run = self._dry_run
        notes = []
        if self._failure:
            notes.append(
                f"The step could not be followed ({self._failure}), so activations are left out. "
                "If a real run gets past that, it needs more than is shown."
            )
        if dry_run.mode.guesses:
            lines = join_names(dry_run.mode.guesses)
            notes.append(
                f"The code reads values that a plan does not have ({lines}). "
                "It was given stand-ins, so activations may differ."
            )
        if dry_run.batches.sizes_vary:
            notes.append(
                "Micro-batches differ in size. The memory is for the largest of the first few, "
                "and a later one may be larger."
            )
        if dry_run.batches.regrouping is not None:
            notes.append(
                "The time is for batches that are regrouped by length, as they are if the model "
                "cannot see its padding."
            )
        if dry_run.has_left_passes_out:
            notes.append(
                "Only a step's first passes were followed. Each further one adds the rows that it "
                "looks up, or the outputs that the task couples."
            )
        if expert_parallel.find_expert_stacks(model.module):
            notes.append(
                "Tokens are taken to go to all experts evenly. "
                "A rank whose experts get more of them needs more."
            )
        if settings.compile:
            notes.append(
                "The figures are for eager code. "
                "With compile, activations are often smaller, and a step faster."
            )
        if self._needs_one_pass():
            notes.append(
                "Batch norm takes its statistics from the whole batch, so each rank must make one "
                "pass. Set batch_norm.group to allow accumulation and pipelines."
            )
        elif model.batch_norms.layers and not (
            settings.layout_independent or settings.batch_norm.group
        ):
            notes.append(
                "The model has batch norm, so another batch.micro "
                "or number of ranks changes its result."
            )
        model_bytes = sum(parameter.nbytes for parameter in model.dense_parameters.values())
        if model_bytes > GiB and not settings.meta_device:
            size = format_bytes(model_bytes)
            notes.append(
                f"Each rank first builds the whole model in host memory, {size}. "
                "meta_device=true avoids that."
            )
        if settings.init_from:
            notes.append("The weights of init_from were not read or checked.")
        return notes


def _summarise_run(trainer: DryRunTrainer, batch: Any, batch_size: int) -> RunSummary:
    dataset_size = trainer.data.train_loader.source.size
    sequence_length = _sequence_length(trainer.model, batch)
    return RunSummary(
        parameters=_count_parameters(trainer),
        steps=trainer.steps,
        samples_per_update=batch_size,
        tokens_per_update=None if sequence_length is None else sequence_length * batch_size,
        samples_in_dataset=dataset_size,
        epochs=trainer.steps * batch_size / dataset_size if dataset_size else dataset_size,
        rates=_rate_curves(trainer),
    )


def _sequence_length(model: ParallelModel, batch: Any) -> int | None:
    """Returns the number of tokens in a sample, or None if the model seems to take no tokens.

    The tokens are taken to be the first 2-D tensor of integers among the arguments of `forward`.
    """
    args, kwargs = model.inputs.from_batch(batch, None)
    if model.tables.entries:  # The ids that go into tables are not tokens.
        return None
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point():
            return value.shape[1]
    return None


def _count_parameters(trainer: DryRunTrainer) -> ParameterCounts:
    sizes = trainer.model.parameter_sizes
    by_module: Counter[str] = Counter()
    for name, size in sizes.items():
        by_module[name.partition(".")[0]] += size.numel
    return ParameterCounts(
        model=trainer.settings.model.name,
        total=sum(size.numel for size in sizes.values()),
        trained=sum(size.numel for size in sizes.values() if size.is_trained),
        modules=dict(by_module),
        companions={
            name: sum(size.numel for size in model.parameter_sizes.values())
            for name, model in trainer.companions.models.items()
        },
    )


def _rate_curves(trainer: DryRunTrainer) -> dict[str, RateCurve]:
    """Returns evenly spaced points of each learning rate's schedule, and also its highest point."""
    spaced_steps = np.linspace(1, trainer.steps, _RATE_POINTS_COMPUTED).round()
    steps = np.unique(spaced_steps).astype(int).tolist()
    rates = [trainer.learning_rates_at(step) for step in steps]
    reported = np.linspace(0, len(steps) - 1, _RATE_POINTS_REPORTED).round().astype(int).tolist()
    curves = {}
    for name in rates[0]:
        values = [rates_at_step[name] for rates_at_step in rates]
        highest = values.index(max(values))
        curves[name] = [(steps[index], values[index]) for index in sorted({*reported, highest})]
    return curves


def _summarise_hardware(hardware: Hardware, devices: int) -> HardwareSummary:
    return HardwareSummary(
        name=hardware.name,
        memory=hardware.memory,
        flops=hardware.flops,
        efficiency=hardware.efficiency,
        devices_per_host=hardware.devices_per_host,
        within_host=hardware.within_host,
        between_hosts=hardware.between_hosts,
        devices=devices,
        usable=hardware.usable_memory,
    )
