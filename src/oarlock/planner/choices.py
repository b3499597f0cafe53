"""Lists the ways to lay a run out on some devices, and writes one as overrides."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from oarlock.engine.building.datasets import shares_for
from oarlock.engine.building.model import Model
from oarlock.errors import InputError
from oarlock.mesh import Layout
from oarlock.mesh.collectives import Team
from oarlock.parallel import context, experts, tensor
from oarlock.parallel.pipeline.schedules import Schedule
from oarlock.planner.formulas import Choice
from oarlock.settings import Settings, schema

_SCHEDULES = (schema.Pipeline(schedule="1f1b"), schema.Pipeline(schedule="interleaved_1f1b"))
_MOST_CONTEXT_RANKS, _MOST_STAGES = 64, 64


def _divisors(number: int, most: int | None = None) -> list[int]:
    return [n for n in range(1, min(number, most or number) + 1) if number % n == 0]


def as_set(settings: Settings, devices: int, group: int) -> Choice:
    layout, sharding = Layout.fit(settings.mesh, devices), settings.sharding
    given = settings.pipeline if layout.pipeline > 1 else schema.Pipeline()
    return Choice(
        layout,
        shares_for(settings, layout, group),
        Schedule.of(given, layout.pipeline),
        *(settings.recompute, sharding.keep_gathered, sharding.offload),
        cuts=tuple(given.cuts) if given.cuts else None,
    )


def degrees_served(
    model: Model, batch: Any, settings: Settings, devices: int, per_host: int
) -> dict[str, list[int]]:
    """Those that a look at the model does not rule out. The engine has the last word."""
    module, plan = model.module, model.plan
    found = {axis: [1] for axis in ("tensor", "pipeline", "context", "expert")}
    if plan.columns or plan.rows or plan.vocabulary:
        with contextlib.suppress(InputError):
            degrees = _divisors(devices, per_host)[1:]
            found["tensor"] += [n for n in degrees if not tensor.indivisible(module, plan, n)]
    if plan.chain and not settings.companions:
        found["pipeline"] = _divisors(devices, min(len(set(plan.chain)), _MOST_STAGES))
    fields = plan.sequence_fields, settings.plan.sequence_fields or []
    for degree in _divisors(devices, _MOST_CONTEXT_RANKS)[1:]:
        with contextlib.suppress(InputError):
            context.check_serves(module, batch, *fields, Team(degree))
            found["context"].append(degree)
    if counts := [layer.count for layer in experts.mixtures(module).values()]:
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
    model: Model,
    degrees: dict[str, list[int]],
    devices: int,
    group: int,
    offload: bool,
) -> Iterator[Choice]:
    @functools.cache
    def cuttings(data_ranks: int, pipeline: int) -> list[tuple[Any, Schedule]]:
        share, found = -(-settings.batch.size // data_ranks), {}
        sizes = {-(-share // 2**n) for n in range(share.bit_length() + 1)} | {*_divisors(share, 16)}
        pipelines = [settings.pipeline, *_SCHEDULES]
        for given, micro in itertools.product(
            pipelines if pipeline > 1 else pipelines[1:2], sorted(sizes)
        ):
            batch = settings.batch.model_copy(update={"micro": micro})
            changed = settings.model_copy(update={"batch": batch, "pipeline": given})
            with contextlib.suppress(InputError):
                shares = shares_for(changed, Layout(data_ranks, pipeline=pipeline), group)
                schedule = Schedule.of(given, pipeline)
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
        given, schedule = settings.pipeline, choice.schedule
        others["pipeline.schedule"] = schedule.name, given.schedule
        if given.stages_per_rank not in (None, schedule.per_rank):
            changes["pipeline.stages_per_rank"] = None
    changes |= {key: new for key, (new, old) in others.items() if new != old}
    return [
        f"{key}={'null' if value is None else str(value).lower()}" for key, value in changes.items()
    ]
