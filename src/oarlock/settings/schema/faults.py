"""The settings that say when a run has gone wrong, and what it then does."""

from typing import Annotated

from pydantic import Field, model_validator

from oarlock.settings.schema.section import Count, Number, Seconds, Section, Wholes


class Timeout(Section):
    start: Seconds = 7200
    """Seconds for starting and preparing, and for compiling, saving or a loop's body."""
    step: Seconds = 600
    """Seconds for loading or computing a batch, and for a rank that gives no sign of life."""
    run: Seconds | None = None
    """Seconds after which the job finishes its step, saves and ends."""


class Guard(Section):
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
    def _has_effects(self) -> "Guard":
        for name, needed in (("window", "spike"), ("most_rollbacks", "rollback")):
            is_changed = getattr(self, name) != Guard.model_fields[name].default
            if is_changed and getattr(self, needed) is None:
                raise ValueError(f"its {name} has no effect without guard.{needed}")
        return self
