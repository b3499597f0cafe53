"""Keeps a host's agent in touch with the agents of the other hosts, for one round.

A round is one attempt at the run, and lasts from one rendezvous to the next. During it, each agent
publishes a `HostStatus` in the rendezvous's store several times a second. In that way all agents
learn of a failure, a signal, a lost host or a new host, and reach the same decision about what to
do next.
"""

import contextlib
import itertools
import json
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import torch.distributed as dist

from oarlock.launch.failures import Failure
from oarlock.watchdog.hang_detector import PausableClock

SECONDS_UNTIL_LOST = 15


@dataclass(frozen=True)
class HostStatus:
    """What a host's agent tells the others.

    Attributes:
        ranks: How many ranks the host can run.
        has_store: Whether the rendezvous's store runs on this host, which then gets the first
            ranks.
        name: The host's name.
        address: The IP address from which it reaches the rendezvous.
        tick: Counts the updates. If it stands still, the host is lost.
        has_ended: Whether its ranks have ended, in this round.
        failure: Why its ranks ended early, or None if they did not.
        may_restart: Whether it has restarts left.
        is_leaving: Whether it has had a stop signal.
        has_newcomers: Whether other hosts are waiting to join. Only the first host sets this.
        has_seen_outcome: Whether it knows how the round has ended, and no longer needs the store.
    """

    ranks: int
    has_store: bool = True
    name: str = socket.gethostname()
    address: str = "127.0.0.1"
    tick: int = 0
    has_ended: bool = False
    failure: Failure | None = None
    may_restart: bool = False
    is_leaving: bool = False
    has_newcomers: bool = False
    has_seen_outcome: bool = False

    def to_json(self) -> str:
        """Returns the status as it is kept in the store."""
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: bytes) -> "HostStatus":
        """Reads what `to_json` has returned."""
        fields = json.loads(text)
        if fields["failure"] is not None:
            fields["failure"] = Failure(**fields["failure"])
        return cls(**fields)


class Peers:
    """The hosts of one round. This base class serves a job whose only host is this one.

    Attributes:
        statuses: The latest status of each host, in the order of their ranks.
        index: This host's index in `statuses`.
        variables: The environment variables with which this host's ranks find the others.
    """

    def __init__(self, status: HostStatus) -> None:
        self.statuses = [status]
        self.index = 0
        self.variables: dict[str, str] = {}
        self._own_status = status

    def report_end(self, failure: Failure | None, may_restart: bool, is_leaving: bool) -> None:
        """Tells the hosts that this one's ranks have ended, and how."""
        status = replace(
            self._own_status,
            has_ended=True,
            failure=failure,
            may_restart=may_restart,
            is_leaving=is_leaving,
        )
        self._publish(status)

    def rank_ranges(self) -> list[range]:
        """Returns the global ranks of each host."""
        bounds = itertools.accumulate((status.ranks for status in self.statuses), initial=0)
        return [range(start, stop) for start, stop in itertools.pairwise(bounds)]

    def lost_hosts(self) -> list[int]:
        """Returns the indices of the hosts that have been silent for too long."""
        return []

    def close(self) -> None:
        """Ends the round."""

    def _publish(self, status: HostStatus) -> None:
        self._own_status = status
        self.statuses = [status]


class RemotePeers(Peers):
    """The hosts of one round on a cluster.

    A thread talks to the store, because a call over a cut link may not return for minutes.

    Args:
        index: This host's rank at the rendezvous. The attribute `index` may differ from it, because
            the hosts are then sorted by `has_store` and by name.
        hosts: How many hosts have met.
        count_newcomers: Returns how many other hosts are waiting to join.
    """

    def __init__(
        self,
        status: HostStatus,
        store: dist.Store,
        index: int,
        hosts: int,
        count_newcomers: Callable[[], int],
    ) -> None:
        super().__init__(status)
        self._store = store
        self._own_key = f"host/{index}"
        self._count_newcomers = count_newcomers
        store.set(self._own_key, status.to_json())
        keys = [f"host/{number}" for number in range(hosts)]
        by_key = dict(zip(keys, map(HostStatus.from_json, store.multi_get(keys)), strict=True))
        self._keys = sorted(keys, key=lambda key: (not by_key[key].has_store, by_key[key].name))
        self.statuses = [by_key[key] for key in self._keys]
        self.index = self._keys.index(self._own_key)
        self._last_ticks = [-1] * hosts
        self._silent_seconds = [0.0] * hosts
        self._clock = PausableClock()
        self._is_closed = False
        self._period = min(max(0.2, hosts / 200), SECONDS_UNTIL_LOST / 4)
        self._thread = threading.Thread(target=self._exchange, name="oarlock-peers", daemon=True)
        self._thread.start()

    def lost_hosts(self) -> list[int]:
        """Returns the indices of the hosts that have been silent for too long. Call it often.

        This host counts as lost too if it cannot reach the store, because it reads its own status
        back from the store. Another host whose ranks have ended may be silent without being lost.
        """
        seconds = self._clock.lap()
        lost = []
        for index, status in enumerate(self.statuses):
            is_updated = status.tick != self._last_ticks[index]
            self._last_ticks[index] = status.tick
            if is_updated or (status.has_ended and index != self.index):
                self._silent_seconds[index] = 0
            else:
                self._silent_seconds[index] += seconds
            if self._silent_seconds[index] > SECONDS_UNTIL_LOST:
                lost.append(index)
        return lost

    def close(self) -> None:
        """Ends the round, and stops the thread that talks to the store.

        The first host may be running the store, which ends when that host exits. So it waits
        briefly until all hosts have seen the outcome.
        """
        self._publish(replace(self._own_status, has_seen_outcome=True))
        deadline = time.monotonic() + 3 * self._period + 1
        while self.index == 0 and time.monotonic() < deadline:
            if all(status.has_seen_outcome for status in self.statuses):
                break
            time.sleep(0.02)
        self._is_closed = True
        self._thread.join(self._period + 0.5)

    def _publish(self, status: HostStatus) -> None:
        self._own_status = status  # The thread sends it, and reads it back with the others.

    def _exchange(self) -> None:
        """Writes this host's status and reads those of all hosts, until the round is closed."""
        has_newcomers = False
        with contextlib.suppress(Exception):  # The store has gone, which shows as silence.
            for tick in itertools.count(1):
                is_last = self._is_closed
                if self.index == 0 and not self._own_status.has_ended and not has_newcomers:
                    has_newcomers = self._count_newcomers() > 0
                status = replace(self._own_status, tick=tick, has_newcomers=has_newcomers)
                self._store.set(self._own_key, status.to_json())
                texts = self._store.multi_get(self._keys)
                self.statuses = [HostStatus.from_json(text) for text in texts]
                if is_last:
                    return
                time.sleep(self._period)
