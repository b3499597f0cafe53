"""Describes how a rank ended early, as plain data that can leave its process.

An exception cannot always be pickled, and a rank that is killed or hangs raises none. So the
launcher turns every early end into a `Failure`:

- A rank that raises sends its `Failure` through a pipe, in place of its result.
- For a rank that has died, the launcher makes one from the exit code.
- For a hang, it makes one from the watchdog's `HangReport`.

The hosts exchange their failures through `peers`, and each launcher raises the one that most likely
caused the rest (`first_cause`). `tracking.error_logger` writes a failure into the run folder.
"""

import signal
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from oarlock.distributed.launchers import STOP_SIGNALS
from oarlock.errors import Disagreement, Diverged, InputError, OarlockError, Stopped
from oarlock.secrets import redact
from oarlock.tracking.error_logger import format_traceback

FailureKind = Literal["unlogged", "permanent", "error", "stop", "secondary"]

# From the likeliest first cause to the least likely.
_PRECEDENCE: tuple[FailureKind, ...] = ("unlogged", "permanent", "error", "stop", "secondary")


@dataclass(frozen=True)
class Failure:
    """Why a rank, or all the ranks of a host, ended before the run was finished.

    Attributes:
        message: What to tell the user.
        status: The exit status that the launcher should end with.
        kind: One of these.
            `unlogged`: the rank raised nothing, because it was killed, exited, hung or was lost.
            `permanent`: it raised an error that a restart would only repeat, such as bad input.
            `error`: it raised any other exception.
            `stop`: a signal stopped it in good order.
            `secondary`: its launcher ended it because of what happened on another host.
        time: When it happened, in seconds since the epoch.
        step: The step that was under way, or 0 if training had not begun.
        mismatched_ranks: The ranks whose settings, code or data differ from those of the first
            rank. An elastic job may go on without the hosts of these ranks.
        killed_by: The number of the signal that killed the rank, if one did.
    """

    message: str
    status: int = 1
    kind: FailureKind = "error"
    time: float = field(default_factory=time.time)
    step: int = 0
    mismatched_ranks: Sequence[int] = ()
    killed_by: int | None = None

    @classmethod
    def from_exception(cls, error: BaseException, rank: int) -> "Failure":
        """Describes an exception. The message has a traceback unless it is an `OarlockError`."""
        if isinstance(error, Stopped):
            return cls("", int(error.code or 0), "stop")
        if isinstance(error, OarlockError):
            is_permanent = isinstance(error, InputError | Diverged)
            return cls(
                redact(str(error)),
                error.exit_status,
                "permanent" if is_permanent else "error",
                mismatched_ranks=error.ranks if type(error) is Disagreement else (),
            )
        return cls(f"rank {rank} failed.\n{redact(format_traceback(error))}")

    @classmethod
    def from_exit_code(cls, code: int, rank: int) -> "Failure":
        """Describes a process that ended with no result. A `code` of -N stands for signal N."""
        if code >= 0:
            return cls(f"rank {rank} exited early, with status {code}", kind="unlogged")
        number = -code
        names = {known.value: known.name for known in signal.Signals}
        name = names.get(number, f"signal {number}")
        status = 128 + number if number in STOP_SIGNALS else 1
        return cls(f"rank {rank} was killed by {name}", status, "unlogged", killed_by=number)

    @property
    def is_retryable(self) -> bool:
        """Whether a restart might get past this failure."""
        return self.status == 1 and self.kind != "permanent"


def first_cause(failures: Iterable[Failure | None]) -> Failure | None:
    """Returns the failure that most likely caused the others, or None if there is none.

    Failures are ranked by their `kind`, in the order of `_PRECEDENCE`, and the earliest `time` only
    breaks a tie. The time alone would mislead: when a rank is killed, the other ranks' collectives
    raise errors, and those may be stamped before the launcher has noticed the death.
    """
    return min(
        filter(None, failures),
        key=lambda failure: (_PRECEDENCE.index(failure.kind), failure.time),
        default=None,
    )


class RankFailed(OarlockError):
    """A rank's `Failure`, raised in the process that reports it.

    Attributes:
        killed_by: The number of the signal that killed the rank, if one did.
    """

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.exit_status = failure.status
        self.killed_by = failure.killed_by


def raise_if_failed(failure: Failure | None) -> None:
    """Raises `Stopped` for a stop by a signal, and `RankFailed` for any other failure."""
    if failure is None:
        return
    if failure.kind == "stop":
        raise Stopped(failure.status - 128)
    raise RankFailed(failure)
