"""How a rank ended early, in a form that can leave its process."""

import signal
import time
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from oarlock.distributed.launchers import STOP_SIGNALS
from oarlock.errors import Disagreement, Diverged, InputError, OarlockError, Stopped
from oarlock.secrets import redact


@dataclass(frozen=True)
class Failure:
    message: str
    status: int = 1
    kind: Literal["error", "final", "silent", "stop", "echo"] = "error"
    """A restart would repeat a `final` error. No rank has logged a `silent` one. An `echo` is of
    ranks that were ended for what happened on another host."""
    time: float = field(default_factory=time.time)
    step: int = 0
    strangers: Sequence[int] = ()
    """The ranks without which it would not have happened."""

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, Stopped):
            return cls("", int(error.code or 0), "stop")
        if isinstance(error, OarlockError):
            is_final = isinstance(error, InputError | Diverged)
            failure = cls(redact(str(error)), error.exit_status, "final" if is_final else "error")
            return (
                replace(failure, strangers=error.ranks) if type(error) is Disagreement else failure
            )
        story = "".join(traceback.format_exception(error)).rstrip()
        return cls(f"rank {rank} failed.\n{redact(story)}")

    @classmethod
    def of_exit(cls, code: int, rank: int) -> "Failure":
        if code >= 0:
            return cls(f"rank {rank} exited early, with status {code}", kind="silent")
        names = {number.value: number.name for number in signal.Signals}
        message = f"rank {rank} was killed by {names.get(-code, f'signal {-code}')}"
        return cls(message, 128 - code if -code in STOP_SIGNALS else 1, "silent")

    @property
    def may_pass(self) -> bool:
        """Whether a restart might get past it."""
        return self.status == 1 and self.kind != "final"


def first_cause(failures: Iterable[Failure | None]) -> Failure | None:
    """A rank that ended without a word did so before the others noticed, and failed in turn."""
    order = {"silent": 0, "final": 1, "error": 2, "stop": 3, "echo": 4}
    return min(filter(None, failures), key=lambda f: (order[f.kind], f.time), default=None)


class RankFailed(OarlockError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.exit_status = failure.status


def raise_for(failure: Failure | None) -> None:
    if failure is not None:
        raise Stopped(failure.status - 128) if failure.kind == "stop" else RankFailed(failure)
