"""The settings that say what is recorded of a run.

The settings that say when a run has gone wrong, and what it then does.
"""

from typing import Annotated

from pydantic import Field, model_validator

from oarlock.settings.schema.base import (
    Count,
    Listed,
    Names,
    Number,
    PositiveFloat,
    Seconds,
    Section,
    TypeBlockField,
    Wholes,
)


class LogConfig(Section):
    every: Count = 10
    """Steps between training records."""
    progress_bar: bool = True
    """On a terminal, shows a bar in place of a line for each training record."""
    trackers: Annotated[list[TypeBlockField], Listed] = []
    """`csv`, `tensorboard`, `wandb` or any type, which also get the records and outputs."""
    wait_for_trackers: Seconds = 60
    """The most seconds that the end of a run waits for them."""
    statistics: Names = []
    """Patterns of modules or parameters whose weights and gradients the records describe."""
    peak_flops: PositiveFloat | None = None
    """One device's FLOP/s at its peak. That of a well-known GPU is known."""
    origin: bool = True
    """Records each start's command, commit, diff, packages, environment and source files."""
    source_megabytes: Annotated[PositiveFloat, Field(le=10**6)] = 10
    """The most that those source files take, before compression. The diff has as much."""


class ProfileConfig(Section):
    steps: Annotated[list[Count], Listed] = []
    """Steps at which a trace begins."""
    every: Count | None = None
    """Steps between the beginnings of traces."""
    length: Count = 1
    """Steps in a trace."""
    ranks: Wholes | None = None
    """The ranks that record one. All by default."""
    memory: bool = False
    """Also records each allocation."""
    shapes: bool = False
    """Also records the shapes of each operator's inputs."""
    stacks: bool = False
    """Also records Python's calls."""

    @model_validator(mode="after")
    def _has_steps(self) -> "ProfileConfig":
        fields = type(self).model_fields
        if not (self.steps or self.every) and any(v != fields[n].default for n, v in self):
            raise ValueError("it needs 'steps' or 'every', as in profile.steps=10")
        if self.every and self.length > self.every:
            raise ValueError("its 'length' should be no more than 'every'")
        return self


class TimeoutConfig(Section):
    start: Seconds = 7200
    """Seconds for starting and preparing, and for compiling, saving or a loop's body."""
    step: Seconds = 600
    """Seconds for loading or computing a batch, and for a rank that gives no sign of life."""
    run: Seconds | None = None
    """Seconds after which the job finishes its step, saves and ends."""


class GuardConfig(Section):
    most_skipped: Count = 10
    """This many skipped updates in a row stop the run."""
    spike: Annotated[float, Field(gt=1, allow_inf_nan=False), Number] | None = None
    """Skips an update whose gradient norm is over this many times the usual one."""
    window: Count = 50
    """The usual norm is a moving geometric mean, over about this many steps."""
    rollback: Count | None = None
    """Goes back to a checkpoint instead, and passes over this many steps up to the bad one."""
    most_rollbacks: Count = 10
    """One more stops the run."""
    pass_over: Wholes = []
    """Steps whose update is not made."""

    @model_validator(mode="after")
    def _has_effects(self) -> "GuardConfig":
        for name, needed in (("window", "spike"), ("most_rollbacks", "rollback")):
            is_changed = getattr(self, name) != GuardConfig.model_fields[name].default
            if is_changed and getattr(self, needed) is None:
                raise ValueError(f"its {name} has no effect without guard.{needed}")
        return self
