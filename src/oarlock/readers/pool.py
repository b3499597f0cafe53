"""A trainer's readers: which are up, which to ask next, and what to do when one fails."""

import logging
import threading
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, NamedTuple

from oarlock import wire
from oarlock.data import fingerprint
from oarlock.errors import InputError, OarlockError, join_names
from oarlock.readers.client import (
    Link,
    Refused,
    Unanswered,
    in_background,
    read_certificates,
    refuse_if_forked,
)
from oarlock.readers.identity import DataIdentity
from oarlock.readers.protocol import ReaderInfo, ReaderRequest, flight_library
from oarlock.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_TO_GREET = 5
_SECONDS_BETWEEN_GREETINGS = 0.5
_LONGEST_REST = 1800
_MOST_DEATHS = 3


class Standard(NamedTuple):
    """The reader that answered first. All others must have its data."""

    address: str
    greeting: ReaderInfo


@dataclass(eq=False)
class _Reader:
    address: str
    link: Link | None = None
    """None while it is down."""
    instance: str = ""
    workers: int = 1
    asked: int = 0
    """Requests of this rank that it has now."""
    last_asked: float = 0
    problem: str = ""
    is_refused: bool = False
    is_being_greeted: bool = False
    greet_at: float = 0
    rests_until: float = 0
    failures: int = 0


class ReaderPool:
    reference: Standard | None = None

    def __init__(self, settings: Settings, rank: int) -> None:
        assert settings.data.readers is not None
        refuse_if_forked()
        flight_library()
        self._limits = settings.data.readers
        self._identity = DataIdentity.from_settings(settings)
        self._keys = ["data.train", *(["data.validation"] if settings.data.validation else [])]
        self._certificates = read_certificates(self._limits.certificate)
        readers = [_Reader(address) for address in dict.fromkeys(self._limits.addresses)]
        first = rank % len(readers)  # So that the ranks do not all begin with the same one.
        self._readers = readers[first:] + readers[:first]
        self._changed = threading.Condition()

    def __len__(self) -> int:
        return len(self._readers)

    def connect(self) -> Standard:
        """Waits for one reader at least. One that is not for this job is an error."""
        began = time.monotonic()
        has_warned = False
        with self._changed:
            while self.reference is None:
                self._greet_those_due()
                self._changed.wait_for(lambda: not any(r.is_being_greeted for r in self._readers))
                if refused := [reader for reader in self._readers if reader.is_refused]:
                    raise InputError(f"data.readers: not all are for this job.{_lines(refused)}")
                if self.reference is None:
                    waited = time.monotonic() - began
                    if waited > self._limits.patience:
                        raise self._silence("answered")
                    if waited > 2 and not has_warned:
                        has_warned = True
                        log.warning(
                            "Waiting up to %g s for a reader. data.readers=null loads here.%s",
                            *(self._limits.patience, _lines(self._readers)),
                        )
                    self._changed.wait(_SECONDS_BETWEEN_GREETINGS)
            if down := [reader for reader in self._readers if reader.link is None]:
                log.warning("Starting without these readers, until they answer:%s", _lines(down))
            log.info("Readers %s", join_names(r.address for r in self._readers if r.link))
            return self.reference

    def ask(
        self, request: ReaderRequest, closed: threading.Event, pinned: bool = False
    ) -> list[Any]:
        """The notes and the content, from whichever reader gives them."""
        deadline = time.monotonic() + self._limits.patience
        deaths = 0
        tried = set[_Reader]()
        unable = dict[_Reader, OarlockError]()
        while chosen := self._choose(deadline, closed, tried, set(unable)):
            reader, link, instance = chosen
            began = time.monotonic()
            changes = {"instance": instance, "seconds": self._limits.timeout}
            try:
                answer = wire.WireDecoder(link.get(request.model_copy(update=changes)), pinned)
                outcome, text, notes = answer.decode_next()
            except Unanswered as error:
                outcome = "lost"
                text = str(error)
            finally:
                with self._changed:
                    reader.asked -= 1
            seconds = time.monotonic() - began
            place = f"the reader at {reader.address}"
            if outcome == "done":
                reader.failures = 0
                return [notes, answer.decode_next()]
            if outcome == "busy":
                deadline += seconds
            elif outcome == "died":
                tried.add(reader)
                log.warning("A worker of %s died while it loaded %s.", place, request)
                if (deaths := deaths + 1) == _MOST_DEATHS:
                    raise OarlockError(
                        f"{deaths} workers died while they loaded {request}, the last in {place}. "
                        "Its output says how. The dataset may crash, or run out of memory."
                    )
            elif outcome == "lost":
                tried.add(reader)
                self._lose(reader, link, text, seconds)
            else:
                kind = InputError if outcome == "refused" else OarlockError
                unable[reader] = kind(f"While {place} loaded {request}:\n{text}")
                # Only an OSError may be the fault of one machine, such as a disk that has gone.
                if outcome != "unreadable" or len(unable) == len(self):
                    raise unable[reader]
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_GREET)
                self._lose(reader, link, text.splitlines()[-1], seconds)
        raise next(iter(unable.values()), self._silence(f"gave {request}"))

    def _choose(
        self, deadline: float, closed: threading.Event, tried: set[_Reader], unable: set[_Reader]
    ) -> tuple[_Reader, Link, str] | None:
        """The least busy. After the deadline, only one that has not failed this request."""
        with self._changed:
            while not closed.is_set():
                now = time.monotonic()
                up = [r for r in self._readers if r.link and r not in unable]
                self._greet_those_due(are_needed=not up)
                if choices := [r for r in up if r not in tried] or (up if now < deadline else []):
                    reader = min(choices, key=lambda r: (r.asked / r.workers, r.last_asked))
                    reader.asked = reader.asked + 1
                    reader.last_asked = now
                    assert reader.link is not None
                    return reader, reader.link, reader.instance
                if now >= deadline:
                    return None
                self._changed.wait(_SECONDS_BETWEEN_GREETINGS / 2)
        raise CancelledError

    def _lose(self, reader: _Reader, link: Link, problem: str, seconds: float) -> None:
        """The more time it has cost, the longer it rests, unless no other is left."""
        with self._changed:
            if reader.link is link:
                rest = max(seconds, _SECONDS_BETWEEN_GREETINGS) * 2 ** min(reader.failures, 20)
                reader.rests_until = time.monotonic() + min(rest, _LONGEST_REST)
                reader.link = None
                reader.problem = problem
                reader.failures = reader.failures + 1
                log.warning("The reader at %s is set aside: %s.", reader.address, problem)

    def _greet_those_due(self, are_needed: bool = True) -> None:
        now = time.monotonic()
        for reader in self._readers:
            is_due = now >= reader.greet_at and (are_needed or now >= reader.rests_until)
            if reader.link is None and is_due and not reader.is_being_greeted:
                reader.is_being_greeted = True
                in_background(self._greet, reader)

    def _greet(self, reader: _Reader) -> None:
        has_begun = any(each.last_asked for each in self._readers)  # Until then, `meet` reports.
        try:
            # A new connection, because gRPC waits ever longer before it tries an old one again.
            link = Link(reader.address, self._certificates)
            greeting = link.greet(min(self._limits.timeout, _SECONDS_TO_GREET))
            with self._changed:
                self._check(Standard(reader.address, greeting))
                if reader.problem and has_begun:
                    log.info("The reader at %s answers now.", reader.address)
                reader.instance = greeting.instance
                reader.workers = greeting.workers
                reader.link = link
                reader.is_refused = False
        except Exception as error:
            is_news = isinstance(error, Refused) and not reader.is_refused
            reader.problem = str(error)
            reader.is_refused = isinstance(error, Refused)
            if is_news and has_begun:
                log.warning("The reader at %s is refused: %s.", reader.address, error)
        finally:
            with self._changed:
                reader.greet_at = time.monotonic() + _SECONDS_BETWEEN_GREETINGS
                reader.is_being_greeted = False
                self._changed.notify_all()

    def _check(self, new: Standard) -> None:
        if problems := self._identity.differences(new.greeting.identity):
            raise Refused("; ".join(problems[:6]))
        first = self.reference = self.reference or new
        for key in self._keys:
            pair = (each.greeting.datasets[key].fingerprint for each in (first, new))
            if problem := fingerprint.describe_difference(*pair):
                raise Refused(f"its {key} is not that which {first.address} had first: {problem}")

    def _silence(self, deed: str) -> OarlockError:
        return OarlockError(
            f"No reader {deed} within {self._limits.patience:g} s.{_lines(self._readers)}\n"
            "Start one with 'oarlock reader'. If they are only slow, raise data.readers.patience "
            "or data.readers.timeout."
        )


def _lines(readers: list[_Reader]) -> str:
    return "".join(f"\n  {r.address}: {r.problem or 'it has not answered yet'}" for r in readers)
