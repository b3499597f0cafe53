"""How a rank failed, in a form that can leave its process."""

import signal
import time
import traceback
from dataclasses import dataclass, field

from oarlock.errors import OarlockError


@dataclass(frozen=True)
class Failure:
    message: str
    status: int = 1
    time: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, error: BaseException, rank: int) -> "Failure":
        if isinstance(error, OarlockError):
            return cls(str(error), error.exit_status)
        return cls(f"rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}")

    @classmethod
    def of_exit(cls, code: int, rank: int) -> "Failure":
        """A rank that died without a word did so before the others noticed."""
        if code >= 0:
            return cls(f"rank {rank} exited early, with status {code}.", time=0)
        name = signal.Signals(-code).name
        hint = " The system may have run out of memory." if name == "SIGKILL" else ""
        status = 128 - code if name in ("SIGTERM", "SIGINT", "SIGHUP") else 1
        return cls(f"rank {rank} was killed by {name}.{hint}", status, time=0)


class RankFailed(OarlockError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.exit_status = failure.status
