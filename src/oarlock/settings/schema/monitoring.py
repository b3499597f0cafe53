"""The settings for monitoring a run: logging, profiling, timeouts and the guard against spikes."""

from typing import Annotated

from pydantic import Field, model_validator

from oarlock.settings.schema.base import (
    EnsureList,
    IntList,
    NotBool,
    PositiveFloat,
    PositiveInt,
    Seconds,
    Section,
    StringList,
    TypeBlockField,
)


class LogConfig(Section):
    """The `log` section: what is recorded of a run, how often, and which trackers get it."""

    every: PositiveInt = 10
    """Steps between training records."""
    progress_bar: bool = True
    """On a terminal, shows a bar in place of a line for each training record."""
    trackers: Annotated[list[TypeBlockField], EnsureList] = []
    """They also get the records and outputs: `csv`, `tensorboard`, `wandb`, `aim` or any type."""
    wait_for_trackers: Seconds = 60
    """The most seconds that a run waits at its end for the trackers to finish."""
    statistics: StringList = []
    """Patterns of modules or parameters whose weights and gradients the records describe."""
    peak_flops: PositiveFloat | None = None
    """One device's peak FLOP/s. Oarlock has this figure built in for well-known GPUs."""
    origin: bool = True
    """Records the command, commit, diff, packages, environment and source files at every start."""
    source_megabytes: Annotated[PositiveFloat, Field(le=10**6)] = 10
    """The size limit for the recorded source files, before compression, and also for the diff."""


class ProfileConfig(Section):
    """The `profile` section: the steps that PyTorch's profiler traces, and what it records."""

    steps: Annotated[list[PositiveInt], EnsureList] = []
    """Steps at which a trace begins."""
    every: PositiveInt | None = None
    """Steps between the beginnings of traces."""
    length: PositiveInt = 1
    """Steps in a trace."""
    ranks: IntList | None = None
    """The ranks that record a trace. The default is all ranks."""
    memory: bool = False
    """Also records each allocation."""
    shapes: bool = False
    """Also records the shapes of each operator's inputs."""
    stacks: bool = False
    """Also records Python's calls."""

    @model_validator(mode="after")
    def _check_has_steps(self) -> "ProfileConfig":
        fields = type(self).model_fields
        is_configured = any(value != fields[name].default for name, value in self)
        if is_configured and not (self.steps or self.every):
            raise ValueError("it needs 'steps' or 'every', as in profile.steps=10")
        if self.every and self.length > self.every:
            raise ValueError("its 'length' should be no more than 'every'")
        return self


class TimeoutConfig(Section):
    """The `timeout` section: when a rank counts as hung, and how long a job may run."""

    start: Seconds = 7200
    """The time limit in seconds for each slow phase: starting, preparing data, compiling, saving,
    and the body of your own loop."""
    step: Seconds = 600
    """The time limit in seconds for loading or computing a batch, and for a silent rank."""
    run: Seconds | None = None
    """Seconds after which the job finishes its step, saves and ends."""


class GuardConfig(Section):
    """The `guard` section: when a bad update is skipped or rolled back, and when the run stops."""

    most_skipped: PositiveInt = 10
    """This many skipped updates in a row stop the run."""
    spike: Annotated[float, Field(gt=1, allow_inf_nan=False), NotBool] | None = None
    """Skips an update whose gradient norm is over this many times the usual one."""
    window: PositiveInt = 50
    """The usual norm is a moving geometric mean, over about this many steps."""
    rollback: PositiveInt | None = None
    """After a spike or too many skipped updates, the run goes back to a checkpoint. It then skips
    the updates of this many steps, ending with the first bad step."""
    most_rollbacks: PositiveInt = 10
    """The most rollbacks in a run. One more stops the run."""
    pass_over: IntList = []
    """Steps whose updates are left out."""

    @model_validator(mode="after")
    def _check_options_have_effect(self) -> "GuardConfig":
        for name, needed in (("window", "spike"), ("most_rollbacks", "rollback")):
            is_changed = getattr(self, name) != GuardConfig.model_fields[name].default
            if is_changed and getattr(self, needed) is None:
                raise ValueError(f"its {name} has no effect without guard.{needed}")
        return self
