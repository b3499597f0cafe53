"""Puts a plan together, as the plain data that `oarlock plan --json` prints."""

import functools
import math
from collections import Counter
from dataclasses import asdict
from typing import Any

import numpy as np
from torch import Tensor

from oarlock.engine.garbage import collect_garbage_every
from oarlock.errors import InputError, join_names
from oarlock.parallel import expert_parallel
from oarlock.planner import search
from oarlock.planner.cost_model import Choice, Formulas
from oarlock.planner.dry_run import Rank, Rehearsal, Rehearser, silence
from oarlock.planner.hardware import GiB, Hardware, amount
from oarlock.planner.profile import Profiler
from oarlock.planner.search import Ranking
from oarlock.settings import load_settings, schema, to_stored_data

_RATES_SEEN = 2000
_RATES_KEPT = 100
_MOST_SAMPLES_PROFILED = 8


class Planner:
    def __init__(self, target: str, overrides: list[str], hardware: Hardware) -> None:
        self._reload = lambda more: load_settings(target, [*overrides, *more])
        self.settings = settings = self._reload([])
        self._hardware = hardware
        self._rehearser = Rehearser(settings, hardware)
        self._group = self._rehearser.group(settings)
        self._formulas: Formulas | None = None

    def plan(self, devices: int, ranks_layouts: bool) -> dict[str, Any]:
        # As in a run, what a cycle holds stays until after the step.
        with collect_garbage_every(1) as collect_garbage, silence():
            collect_garbage(0)
            plan = {
                "estimates": True,
                "settings": to_stored_data(self.settings),
                **self._probe(devices),
            }
            try:
                plan["as_set"] = self._as_set(devices)
            except InputError as error:
                if not ranks_layouts:
                    raise
                plan["as_set"] = {"refused": str(error)}
            plan["ranking"] = self._ranking(devices) if ranks_layouts else None
        hardware = asdict(self._hardware) | {"devices": devices, "usable": self._hardware.usable}
        return plan | {"hardware": hardware, "notes": self._notes()}

    def _probe(self, devices: int) -> dict[str, Any]:
        """One pass of a few samples on one rank, for all that does not depend on the layout."""
        settings = self.settings
        rehearser = self._rehearser
        size = max(2, min(settings.batch.micro or settings.batch.size, _MOST_SAMPLES_PROFILED))
        if self._group < settings.batch.size:
            size = -(-size // self._group) * self._group
        alone = {
            "mesh": schema.MeshConfig(),
            "batch": schema.BatchConfig(size=min(size, settings.batch.size)),
            "sharding": schema.ShardingConfig(),
            "recompute": False,
        }
        with rehearser.built(settings.model_copy(update=alone), 1) as (rank,):
            batch = rehearser.batches.of_first_rank(rank.data.batch_split, 1)[0].batch
            rank.forward_backward.inputs.describe(batch)
            profiler = Profiler(rank, rehearser.mode, has_host=not self._hardware.is_cpu)
            with profiler.watching():
                rehearsal = rehearser.step([rank])
            self._failure = rehearsal.failure
            self._model = rank.model
            if rehearsal.failure is None:
                profile = profiler.profile(rehearsal.memory[0])
                self._formulas = Formulas(profile, rank.model.plan, settings, self._hardware)
            if settings.meta_device and not settings.init_from:
                rehearser.fill(rank)
            per_host = self._hardware.devices_per_host
            self._degrees = search.degrees_served(rank.model, batch, settings, devices, per_host)
            return {
                "parameters": _parameters(rank),
                **self._lengths(rank, batch),
                "rates": _rates(rank),
            }

    def _lengths(self, rank: Rank, batch: Any) -> dict[str, Any]:
        size = self.settings.batch.size
        steps = rank.steps
        samples = rank.data.train_loader.source.size
        args, kwargs = rank.forward_backward.inputs.from_batch(batch, None)
        inputs = (x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim == 2)
        ids = next((x for x in inputs if not x.is_floating_point()), None)
        tokens = None if ids is None or rank.model.tables.entries else ids.shape[1] * size
        return {
            "steps": steps,
            "samples_per_update": size,
            "tokens_per_update": tokens,
            "samples_in_dataset": samples,
            "epochs": samples and steps * size / samples,
        }

    def _as_set(self, devices: int) -> dict[str, Any]:
        with self._rehearser.built(self.settings, devices) as ranks:
            rehearsal = self._rehearser.step(ranks)
        return self._described(search.as_set(self.settings, devices, self._group), rehearsal)

    def _described(
        self, choice: Choice, rehearsal: Rehearsal | None, peak: float = 0
    ) -> dict[str, Any]:
        shares = choice.shares
        usable = self._hardware.usable
        failure = rehearsal.failure if rehearsal else None
        peak = max(part.peak for part in rehearsal.memory) if rehearsal else peak
        unknown = {"activations": None, "gathered": None} if failure else {}
        seconds = self._formulas and self._formulas.seconds(choice)
        self._failure = self._failure or failure
        return {
            "layout": str(choice.layout),
            "mesh": vars(choice.layout),
            "batch": str(shares),
            "passes": shares.passes,
            "micro": shares.largest_pass,
            "recompute": choice.recompute,
            "stages": rehearsal and rehearsal.stages,
            "memory": rehearsal and [asdict(part) | unknown for part in rehearsal.memory],
            "peak": int(peak),
            "fits": None if not usable or (failure and peak <= usable) else peak <= usable,
            "seconds": seconds and {**seconds._asdict(), "step": seconds.total},
        }

    def _ranking(self, devices: int) -> dict[str, Any]:
        settings = self.settings
        limit = self._hardware.usable or math.inf
        if self._formulas is None:
            return {"layouts": [], "why_none": "the step could not be followed.", "refused": {}}
        ranking = Ranking(settings, self._reload, self._rehearser, self._formulas, limit)
        every = functools.partial(
            search.choices, settings, self._model, self._degrees, devices, self._group
        )
        ranking.fill(every(offload=False))
        if not ranking.entries and not self._hardware.is_cpu:
            ranking.fill(every(offload=True))
        layouts = [
            {"overrides": e.overrides, **self._described(e.choice, e.rehearsal, e.memory)}
            for e in ranking.entries
        ]
        why_none = None if layouts else self._why_none(ranking, devices)
        return {"layouts": layouts, "why_none": why_none, "refused": ranking.refusals}

    def _why_none(self, ranking: Ranking, devices: int) -> str:
        size = self.settings.batch.size
        degrees = self._degrees
        if ranking.least_memory is None:
            enough = -(-size // devices) * devices
            cause = f"{devices} devices cannot share {size} samples. Use batch.size={enough}."
        elif ranking.least_memory <= ranking.limit and ranking.refusals:
            cause = "the engine refuses those that might fit."
        elif ranking.least_memory <= ranking.limit:
            cause = (
                f"those that were tried need more than the {amount(ranking.limit)} that is usable."
            )
        else:
            least = amount(ranking.least_memory)
            usable = amount(ranking.limit)
            cause = f"the smallest needs about {least} on a device, and {usable} is usable."
        if degrees["tensor"][1:] or degrees["pipeline"][1:] or devices == 1:
            return cause
        return f"{cause} A plan with columns and rows, or with a chain, allows more layouts."

    def _notes(self) -> list[str]:
        settings = self.settings
        model = self._model
        guesses = self._rehearser.mode.guesses
        whole = sum(parameter.nbytes for parameter in model.dense_parameters.values())
        notes = {
            f"The step could not be followed ({self._failure}), so activations are left out. "
            "If a real run gets past that, it needs more than is shown.": self._failure,
            f"The code reads values that a plan does not have ({join_names(guesses)}). "
            "It was given stand-ins, so activations may differ.": guesses,
            "Micro-batches differ in size. The plan is for the largest of the first few, "
            "and a later one may be larger.": self._rehearser.batches.vary,
            "Only a step's first passes were followed. Each further one adds the rows that it "
            "looks up, or the outputs that the task couples.": self._rehearser.has_left_passes_out,
            "Tokens are taken to go to all experts evenly. "
            "A rank whose experts get more of them needs more.": expert_parallel.find_moe_layers(
                model.module
            ),
            "The figures are for eager code. "
            "With compile, activations are often smaller, and a step faster.": settings.compile,
            "The model has batch norm, so another batch.micro "
            "or number of ranks changes its result.": model.batch_norms.layers,
            f"Each rank first builds the whole model in host memory, {amount(whole)}. "
            "meta_device=true avoids that.": whole > GiB and not settings.meta_device,
            "The weights of init_from were not read or checked.": settings.init_from,
        }
        return [note for note, applies in notes.items() if applies]


def _parameters(rank: Rank) -> dict[str, Any]:
    sizes = rank.model.parameter_sizes
    modules = Counter[str]()
    for name, (size, _) in sizes.items():
        modules[name.partition(".")[0]] += size
    companions = rank.companions.models.items()
    return {
        "model": rank.settings.model.name,
        "total": sum(size for size, _ in sizes.values()),
        "trained": sum(size for size, is_trained in sizes.values() if is_trained),
        "modules": dict(modules),
        "companions": {
            n: sum(size for size, _ in m.parameter_sizes.values()) for n, m in companions
        },
    }


def _rates(rank: Rank) -> dict[str, Any]:
    """For each name that the records will have, some of its points and the highest."""
    steps = np.unique(np.linspace(1, rank.steps, _RATES_SEEN).round()).astype(int).tolist()
    rates = [rank.optimizer.learning_rates_at(step) for step in steps]
    kept = np.linspace(0, len(steps) - 1, _RATES_KEPT).round().astype(int).tolist()
    curves = {}
    for name in rates[0]:
        highest = max(range(len(steps)), key=lambda n: rates[n][name])
        curves[name] = [[steps[n], rates[n][name]] for n in sorted({*kept, highest})]
    return curves
