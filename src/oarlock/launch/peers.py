"""This host's view of the others that it trains with, from one rendezvous to the next."""

import contextlib
import itertools
import json
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

from oarlock.launch.failures import Failure
from oarlock.watchdog.hang_detector import PausableClock

SECONDS_UNTIL_LOST = 15


@dataclass(frozen=True)
class HostStatus:
    """What a host tells the others."""

    ranks: int
    serves: bool = True
    """Whether the rendezvous is there."""
    name: str = socket.gethostname()
    address: str = "127.0.0.1"
    beat: int = 0
    has_ended: bool = False
    failure: Failure | None = None
    may_restart: bool = False
    is_leaving: bool = False
    """It has had a signal."""
    has_newcomers: bool = False
    has_heard_all: bool = False

    def as_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of(cls, text: bytes) -> "HostStatus":
        given = json.loads(text)
        return cls(**given | {"failure": given["failure"] and Failure(**given["failure"])})


class Peers:
    """A job on one host has only itself. `notes` are in the order of the hosts' ranks."""

    def __init__(self, note: HostStatus) -> None:
        self.notes = [note]
        self.index = 0
        self._own = note
        self.variables: dict[str, str] = {}
        """For the ranks' environment."""

    def tell(self, **news: Any) -> None:
        self._own = replace(self._own, **news)
        self.notes = [self._own]

    def ranks(self) -> list[range]:
        """Each host's."""
        bounds = itertools.accumulate((note.ranks for note in self.notes), initial=0)
        return [range(*pair) for pair in itertools.pairwise(bounds)]

    def lost(self) -> list[int]:
        return []

    def close(self) -> None:
        pass


class RemotePeers(Peers):
    """A thread talks to the store, because a call over a cut link may not return for minutes."""

    def __init__(
        self, note: HostStatus, store: Any, index: int, hosts: int, newcomers: Callable[[], int]
    ) -> None:
        super().__init__(note)
        self._store = store
        self._key = f"host/{index}"
        self._newcomers = newcomers
        store.set(self._key, note.as_text())
        keys = [f"host/{number}" for number in range(hosts)]
        notes = dict(zip(keys, map(HostStatus.of, store.multi_get(keys)), strict=True))
        self._keys = sorted(keys, key=lambda key: (not notes[key].serves, notes[key].name))
        self.notes = [notes[key] for key in self._keys]
        self.index = self._keys.index(self._key)
        self._beats = [-1] * hosts
        self._silence = [0.0] * hosts
        self._clock = PausableClock()
        self._is_closed = False
        self._period = min(max(0.2, hosts / 200), SECONDS_UNTIL_LOST / 4)
        self._thread = threading.Thread(target=self._exchange, name="oarlock-peers", daemon=True)
        self._thread.start()

    def tell(self, **news: Any) -> None:
        self._own = replace(self._own, **news)

    def _exchange(self) -> None:
        beat = 0
        has_newcomers = False
        is_last = False
        with contextlib.suppress(Exception):  # The store has gone, which shows as silence.
            while not is_last:
                is_last = self._is_closed
                beat = beat + 1
                if self.index == 0 and not self._own.has_ended:
                    has_newcomers = has_newcomers or self._newcomers() > 0
                own = replace(self._own, beat=beat, has_newcomers=has_newcomers)
                self._store.set(self._key, own.as_text())
                self.notes = [HostStatus.of(text) for text in self._store.multi_get(self._keys)]
                time.sleep(0 if is_last else self._period)

    def lost(self) -> list[int]:
        """The hosts that have fallen silent. This one is among them if it hears nothing at all."""
        seconds = self._clock.lap()
        for index, note in enumerate(self.notes):
            is_new = note.beat != self._beats[index] or (note.has_ended and index != self.index)
            self._silence[index] = 0 if is_new else self._silence[index] + seconds
            self._beats[index] = note.beat
        return [
            index for index, silence in enumerate(self._silence) if silence > SECONDS_UNTIL_LOST
        ]

    def close(self) -> None:
        """The first host waits for the others to have heard, because the store may end with it."""
        self.tell(has_heard_all=True)
        end = time.monotonic() + 3 * self._period + 1
        while self.index == 0 and time.monotonic() < end:
            if all(note.has_heard_all for note in self.notes):
                break
            time.sleep(0.02)
        self._is_closed = True
        self._thread.join(self._period + 0.5)
