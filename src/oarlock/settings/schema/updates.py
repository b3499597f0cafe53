"""The settings for what a step updates, with which optimizers, and until when."""

from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, model_validator

from oarlock.settings.blocks import TypeBlock
from oarlock.settings.schema.base import (
    IntList,
    OptimizerField,
    PositiveFloat,
    PositiveInt,
    ScheduleField,
    Section,
    StringList,
)


def _check_names_optimizer(value: object) -> object:
    if not (value is None or isinstance(value, str) or callable(value)):
        raise ValueError("it should name an optimizer, such as sgd")
    return value


class ParameterGroupConfig(Section):
    """An entry of `parameter_groups`, which gives some parameters their own optimizer arguments.

    Any key not listed here is such an argument, for example `lr` or `weight_decay`.
    """

    model_config = ConfigDict(extra="allow")

    name: str | None = None
    """The group's name in records. The default is the group's index."""
    match: StringList | None = None
    """Patterns of parameters, or of the modules that hold them."""
    ndim: IntList | None = None
    """Selects parameters by their number of dimensions. `[0, 1]` selects biases and norms."""
    type: Annotated[Any, AfterValidator(_check_names_optimizer)] = None
    """The group's own optimizer, which takes none of the arguments of the run's."""
    schedule: ScheduleField | None = None
    """Replaces the run's schedule."""
    thaw: PositiveInt | None = None
    """The first step that trains the group. Until then it is frozen."""

    def own_optimizer(self, key: str) -> TypeBlock | None:
        """Returns the group's `type` with its arguments, given the group's key in the settings."""
        return (
            None if self.type is None else TypeBlock(self.type, {**(self.model_extra or {})}, key)
        )

    @model_validator(mode="after")
    def _check_has_selector(self) -> "ParameterGroupConfig":
        if self.match is None and self.ndim is None:
            raise ValueError("it needs 'match', 'ndim' or both")
        return self


class UpdateConfig(Section):
    """An entry of `updates`: one of several updates in a step, as a GAN has."""

    match: StringList | None = None
    """Patterns of the parameters that it trains, or of their modules. All by default."""
    every: PositiveInt = 1
    """It is made in each step whose number is a multiple of this."""
    start: PositiveInt = 1
    """It is made in no step before this one."""
    repeat: PositiveInt = 1
    """It is made this many times in a row, on the same batch."""
    optimizer: OptimizerField | None = None
    """Replaces the run's optimizer. Each update has its own optimizer state in any case."""
    schedule: ScheduleField | None = None
    """Replaces the run's schedule."""
    clip: PositiveFloat | None = None
    """Replaces the run's `clip`."""

    def count_in(self, step: int) -> int:
        """Returns how many times a step makes this update."""
        return self.repeat if step >= self.start and step % self.every == 0 else 0


class StopConfig(Section):
    """The `stop` section, which finishes a run whose validation has stopped improving."""

    lowest: str | None = None
    """The validation metric that should fall."""
    highest: str | None = None
    """The validation metric that should rise."""
    patience: PositiveInt
    """The run finishes after this many evaluations without a new best."""

    @property
    def metric(self) -> str:
        """The name of the metric."""
        return self.lowest or self.highest or ""

    @model_validator(mode="after")
    def _check_one_metric(self) -> "StopConfig":
        if bool(self.lowest) == bool(self.highest):
            raise ValueError("it needs either lowest or highest, as in stop.lowest=loss")
        return self
