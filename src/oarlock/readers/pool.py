"""Tracks which of a trainer's readers are up, sends each request to one, and retries on failure.

A reader that fails is marked as down, and its request goes to another reader. Background threads
keep trying to reconnect, after a back-off that is longer the more time the failed request wasted.
The run fails only if no reader answers for `data.readers.patience` seconds, or if the dataset
itself is at fault.
"""

import logging
import threading
import time
from collections.abc import Collection
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock import wire
from oarlock.data.fingerprint import describe_difference
from oarlock.errors import InputError, OarlockError, join_names
from oarlock.readers.client import (
    ReaderClient,
    ReaderMismatch,
    ReaderUnavailable,
    check_not_forked,
    read_certificates,
    start_daemon_thread,
)
from oarlock.readers.identity import DataIdentity
from oarlock.readers.protocol import ReaderInfo, ReaderRequest, import_flight
from oarlock.settings import Settings

log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 5
_RECONNECT_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 1800
_SECONDS_BEFORE_WAITING_WARNING = 2
# If this many workers die while loading one request, the dataset is blamed and the run fails.
_MAX_WORKER_DEATHS = 3


class ReferenceReader(NamedTuple):
    """The reader that answered first. All the others must have the same data as this one."""

    address: str
    info: ReaderInfo


@dataclass(eq=False)
class _ReaderState:
    """What this rank knows about one reader. Times are those of `time.monotonic`.

    Attributes:
        address: Its `host:port`.
        client: The connection, or None while the reader is down.
        instance: Its `ReaderInfo.instance`, which changes whenever the reader is restarted.
        workers: Its number of worker processes.
        in_flight: The number of this rank's requests that it has not answered yet.
        last_request_at: When this rank last sent it a request, or 0 if it never has.
        problem: Why it last failed.
        is_mismatched: Whether it was rejected because its token, settings, code or data differ.
        is_connecting: Whether a thread is connecting to it now.
        reconnect_at: The earliest time for the next attempt to connect.
        backoff_until: Before this time, this rank reconnects to it only if no other reader is up.
        failures: How often it has failed since its last good answer.
    """

    address: str
    client: ReaderClient | None = None
    instance: str = ""
    workers: int = 1
    in_flight: int = 0
    last_request_at: float = 0
    problem: str = ""
    is_mismatched: bool = False
    is_connecting: bool = False
    reconnect_at: float = 0
    backoff_until: float = 0
    failures: int = 0


class ReaderPool:
    """One rank's view of all the readers. Any number of threads may call `request` at once.

    Attributes:
        reference: The reader whose data the others must match. The first rank finds it with
            `connect`, and the other ranks must be given it before their first request.
    """

    reference: ReferenceReader | None = None

    def __init__(self, settings: Settings, rank: int) -> None:
        assert settings.data.readers is not None
        check_not_forked()
        import_flight()
        self._config = settings.data.readers
        self._identity = DataIdentity.from_settings(settings)
        validation_keys = (block.key for block in settings.data.validation_sets.values())
        self._dataset_keys = ["data.train", *validation_keys]
        self._certificates = read_certificates(self._config.certificate)
        readers = [_ReaderState(address) for address in dict.fromkeys(self._config.addresses)]
        first = rank % len(readers)  # The ranks should not all begin with the same reader.
        self._readers = readers[first:] + readers[:first]
        # It guards the readers' states, and is notified whenever an attempt to connect ends.
        self._condition = threading.Condition()

    def __len__(self) -> int:
        return len(self._readers)

    def connect(self) -> ReferenceReader:
        """Waits until at least one reader answers, and returns the reference reader.

        A reader whose token, settings, code or data differ from this job's raises an `InputError`
        here. If such a reader turns up later in the run, it is only skipped.
        """
        start = time.monotonic()
        has_warned = False
        with self._condition:
            while self.reference is None:
                self._start_due_connections()
                self._condition.wait_for(self._no_connection_is_pending)
                mismatched = [reader for reader in self._readers if reader.is_mismatched]
                if mismatched:
                    problems = _format_problems(mismatched)
                    raise InputError(f"data.readers: not all are for this job.{problems}")
                if self.reference is None:
                    waited = time.monotonic() - start
                    if waited > self._config.patience:
                        raise self._no_answer_error("answered")
                    if waited > _SECONDS_BEFORE_WAITING_WARNING and not has_warned:
                        has_warned = True
                        log.warning(
                            "Waiting up to %g s for a reader. data.readers=null loads here.%s",
                            self._config.patience,
                            _format_problems(self._readers),
                        )
                    self._condition.wait(_RECONNECT_SECONDS)
            down = [reader for reader in self._readers if reader.client is None]
            if down:
                problems = _format_problems(down)
                log.warning("Starting without these readers, until they answer:%s", problems)
            up = [reader.address for reader in self._readers if reader.client]
            log.info("Readers %s", join_names(up))
            return self.reference

    def request(
        self, request: ReaderRequest, cancelled: threading.Event, pinned: bool = False
    ) -> tuple[dict[int, str] | None, Any]:
        """Sends a request to one reader after another, until one answers it.

        Args:
            request: The request.
            cancelled: Once this event is set, the call stops retrying and raises `CancelledError`.
            pinned: Whether to put the answer's tensors in page-locked memory.

        Returns:
            The hashes of a batch's samples if the request asked for them, and the content.
        """
        deadline = time.monotonic() + self._config.patience
        worker_deaths = 0
        tried: set[_ReaderState] = set()
        # The error that the dataset raised, for each reader on which it raised one.
        errors: dict[_ReaderState, OarlockError] = {}
        while True:
            chosen = self._choose_reader(deadline, cancelled, tried, errors.keys())
            if chosen is None:
                raise next(iter(errors.values()), self._no_answer_error(f"gave {request}"))
            reader, client, instance = chosen
            start = time.monotonic()
            changes = {"instance": instance, "seconds": self._config.timeout}
            try:
                answer = wire.WireDecoder(client.get(request.model_copy(update=changes)), pinned)
                outcome, text, digests = answer.decode_next()
            except ReaderUnavailable as error:
                outcome = "lost"
                text = str(error)
            finally:
                with self._condition:
                    reader.in_flight -= 1
            seconds = time.monotonic() - start
            name = f"the reader at {reader.address}"

            if outcome == "done":
                reader.failures = 0
                return digests, answer.decode_next()
            if outcome == "busy":  # The reader is alive, so the wait is not counted against it.
                deadline += seconds
            elif outcome == "died":
                tried.add(reader)
                log.warning("A worker of %s died while it loaded %s.", name, request)
                worker_deaths += 1
                if worker_deaths == _MAX_WORKER_DEATHS:
                    raise OarlockError(
                        f"{worker_deaths} workers died while they loaded {request}, the last in "
                        f"{name}. Its output says how. The dataset may crash, or run out of memory."
                    )
            elif outcome == "lost":
                tried.add(reader)
                self._mark_down(reader, client, text, seconds)
            else:
                error_type = InputError if outcome == "refused" else OarlockError
                errors[reader] = error_type(f"While {name} loaded {request}:\n{text}")
                # Only an OSError may be the fault of one machine, such as a disk that has gone.
                if outcome != "unreadable" or len(errors) == len(self):
                    raise errors[reader]
                deadline = min(deadline, time.monotonic() + _HANDSHAKE_SECONDS)
                self._mark_down(reader, client, text.splitlines()[-1], seconds)

    def _choose_reader(
        self,
        deadline: float,
        cancelled: threading.Event,
        tried: Collection[_ReaderState],
        excluded: Collection[_ReaderState],
    ) -> tuple[_ReaderState, ReaderClient, str] | None:
        """Waits for a reader that is up, and reserves the least busy one.

        Readers in `excluded` are never chosen. A reader in `tried` is chosen only if no untried
        reader is up and the `deadline` has not passed. Returns the reader with its client and
        instance, or None if there is no reader to choose at the deadline.
        """
        with self._condition:
            while not cancelled.is_set():
                now = time.monotonic()
                up = [each for each in self._readers if each.client and each not in excluded]
                self._start_due_connections(ignore_backoff=not up)
                candidates = [each for each in up if each not in tried]
                if not candidates and now < deadline:
                    candidates = up
                if candidates:
                    reader = min(candidates, key=_busyness)
                    reader.in_flight += 1
                    reader.last_request_at = now
                    assert reader.client is not None
                    return reader, reader.client, reader.instance
                if now >= deadline:
                    return None
                self._condition.wait(_RECONNECT_SECONDS / 2)
        raise CancelledError

    def _mark_down(
        self, reader: _ReaderState, client: ReaderClient, problem: str, seconds: float
    ) -> None:
        """Drops a failed connection, and sets the reader's back-off.

        The back-off is the `seconds` that the failed request took, doubled for each earlier failure
        in a row.
        """
        with self._condition:
            if reader.client is not client:  # Another thread has dropped it already.
                return
            backoff = max(seconds, _RECONNECT_SECONDS) * 2 ** min(reader.failures, 20)
            reader.backoff_until = time.monotonic() + min(backoff, _MAX_BACKOFF_SECONDS)
            reader.client = None
            reader.problem = problem
            reader.failures += 1
            log.warning("The reader at %s is set aside: %s.", reader.address, problem)

    def _no_connection_is_pending(self) -> bool:
        return not any(reader.is_connecting for reader in self._readers)

    def _start_due_connections(self, ignore_backoff: bool = True) -> None:
        """Starts a thread that connects to each reader which is down and due for an attempt."""
        now = time.monotonic()
        for reader in self._readers:
            is_due = now >= reader.reconnect_at and (ignore_backoff or now >= reader.backoff_until)
            if reader.client is None and is_due and not reader.is_connecting:
                reader.is_connecting = True
                start_daemon_thread(self._connect_to, reader)

    def _connect_to(self, reader: _ReaderState) -> None:
        """Makes one attempt to connect to a reader, and records the result in its state."""
        # Before the first request, `connect` reports on all the readers at once.
        should_log = any(each.last_request_at for each in self._readers)
        try:
            # The client is a new one, because gRPC waits ever longer before it retries an old one.
            client = ReaderClient(reader.address, self._certificates)
            info = client.handshake(min(self._config.timeout, _HANDSHAKE_SECONDS))
            with self._condition:
                self._check_matches(reader.address, info)
                if reader.problem and should_log:
                    log.info("The reader at %s answers now.", reader.address)
                reader.instance = info.instance
                reader.workers = info.workers
                reader.client = client
                reader.is_mismatched = False
        except Exception as error:
            was_mismatched = reader.is_mismatched
            reader.problem = str(error)
            reader.is_mismatched = isinstance(error, ReaderMismatch)
            if reader.is_mismatched and not was_mismatched and should_log:
                log.warning("The reader at %s is refused: %s.", reader.address, error)
        finally:
            with self._condition:
                reader.reconnect_at = time.monotonic() + _RECONNECT_SECONDS
                reader.is_connecting = False
                self._condition.notify_all()

    def _check_matches(self, address: str, info: ReaderInfo) -> None:
        """Raises `ReaderMismatch` unless a reader has this job's settings, code and data.

        The first reader with the right settings and code becomes the reference for the data.
        """
        differences = self._identity.differences(info.identity)
        if differences:
            raise ReaderMismatch("; ".join(differences[:6]))
        if self.reference is None:
            self.reference = ReferenceReader(address, info)
        for key in self._dataset_keys:
            expected = self.reference.info.datasets[key].fingerprint
            difference = describe_difference(expected, info.datasets[key].fingerprint)
            if difference:
                raise ReaderMismatch(
                    f"its {key} is not that which {self.reference.address} had first: {difference}"
                )

    def _no_answer_error(self, action: str) -> OarlockError:
        problems = _format_problems(self._readers)
        return OarlockError(
            f"No reader {action} within {self._config.patience:g} s.{problems}\n"
            "Start one with 'oarlock reader'. If they are only slow, raise data.readers.patience "
            "or data.readers.timeout."
        )


def _busyness(reader: _ReaderState) -> tuple[float, float]:
    """Orders readers by their requests per worker, and then by how recently they were asked."""
    return reader.in_flight / reader.workers, reader.last_request_at


def _format_problems(readers: list[_ReaderState]) -> str:
    """Returns an indented line for each reader, which says why it is down."""
    return "".join(
        f"\n  {reader.address}: {reader.problem or 'it has not answered yet'}" for reader in readers
    )
