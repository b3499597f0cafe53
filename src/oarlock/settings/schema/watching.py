"""The settings that say what is recorded of a run."""

from typing import Annotated

from pydantic import Field, model_validator

from oarlock.settings.schema.section import (
    Count,
    Listed,
    Names,
    Positive,
    Seconds,
    Section,
    TypeBlock,
    Wholes,
)


class Log(Section):
    every: Count = 10
    """Steps between training records."""
    progress_bar: bool = True
    """On a terminal, shows a bar in place of a line for each training record."""
    trackers: Annotated[list[TypeBlock], Listed] = []
    """`csv`, `tensorboard`, `wandb` or any type, which also get the records and outputs."""
    wait_for_trackers: Seconds = 60
    """The most seconds that the end of a run waits for them."""
    statistics: Names = []
    """Patterns of modules or parameters whose weights and gradients the records describe."""
    peak_flops: Positive | None = None
    """One device's FLOP/s at its peak. That of a well-known GPU is known."""
    origin: bool = True
    """Records each start's command, commit, diff, packages, environment and source files."""
    source_megabytes: Annotated[Positive, Field(le=10**6)] = 10
    """The most that those source files take, before compression. The diff has as much."""


class Profile(Section):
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
    def _has_steps(self) -> "Profile":
        fields = type(self).model_fields
        if not (self.steps or self.every) and any(v != fields[n].default for n, v in self):
            raise ValueError("it needs 'steps' or 'every', as in profile.steps=10")
        if self.every and self.length > self.every:
            raise ValueError("its 'length' should be no more than 'every'")
        return self
