"""The shape of a plan, as the plain data that `oarlock plan --json` prints.

Sizes are in bytes, times in seconds, and bandwidths in bytes a second.
"""

from typing import TypedDict, final

# The learning rate over the run, as pairs of a step and the rate at that step.
RateCurve = list[tuple[int, float]]


class ParameterCounts(TypedDict):
    """How many parameters the model has."""

    model: str
    """The name of the model's class or factory."""
    total: int
    trained: int
    modules: dict[str, int]
    """The count in each of the model's direct children."""
    companions: dict[str, int]


class RunSummary(TypedDict):
    """The parts of a plan that do not depend on the layout."""

    parameters: ParameterCounts
    steps: int
    samples_per_update: int
    tokens_per_update: int | None
    """It is None if the model takes no 2-D tensor of token ids, or if it has embedding tables."""
    samples_in_dataset: int | None
    epochs: float | None
    rates: dict[str, RateCurve]
    """Each learning rate's curve, under the name that the rate will be logged with."""


class LayoutEstimate(TypedDict):
    """The memory and the time of one layout."""

    layout: str
    mesh: dict[str, int]
    batch: str
    passes: int
    micro: int
    recompute: bool | str
    """The setting's value. For `auto`, it says how many blocks that comes to."""
    stages: str | None
    memory: list[dict[str, int | None]] | None
    """The fields of a `MemoryUsage` for each rank of the pipeline, or None if there was no dry run.
    `activations` and `gathered` are None if the dry run's step raised an error."""
    peak: int
    fits: bool | None
    """Whether `peak` is within a device's usable memory, or None if that is not known."""
    seconds: dict[str, float] | None
    """The fields of a `StepTime`, and then their sum as `step`."""


class RankedEstimate(LayoutEstimate):
    """A layout that the search has found, with the overrides that give it."""

    overrides: list[str]


@final
class RefusedLayout(TypedDict):
    """The engine's error for a layout that it refuses."""

    refused: str


class RankingResult(TypedDict):
    """The fastest layouts that fit."""

    layouts: list[RankedEstimate]
    why_none: str | None
    refused: dict[str, str]
    """The engine's error for each override that it refused."""


class HardwareSummary(TypedDict):
    """The fields of `Hardware`, the number of devices, and the usable memory of each."""

    name: str
    memory: int | None
    flops: float
    efficiency: float
    devices_per_host: int
    within_host: float
    between_hosts: float
    devices: int
    usable: float | None


class PlanResult(RunSummary):
    """A whole plan."""

    estimates: bool
    """Always true, to say that nothing was measured."""
    settings: object
    as_set: LayoutEstimate | RefusedLayout
    """The layout that the settings give."""
    ranking: RankingResult | None
    hardware: HardwareSummary
    notes: list[str]
