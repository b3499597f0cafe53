"""Finds the other hosts through torchrun's elastic rendezvous, as often as they change."""

import contextlib
import logging
import os
import socket
import threading
import time
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from oarlock import compat
from oarlock.distributed import launchers
from oarlock.distributed.process_groups import interface_towards, start_store_server
from oarlock.errors import InputError, OarlockError, Stopped
from oarlock.launch.cluster import MOST_SECONDS_TO_MEET, Cluster
from oarlock.launch.peers import SECONDS_UNTIL_LOST, HostStatus, Peers, RemotePeers
from oarlock.launch.signals import LauncherSignals

log = logging.getLogger(__name__)

_LAST_CALL = timedelta(seconds=5)
_STORE_TIMEOUT = timedelta(seconds=2 * SECONDS_UNTIL_LOST)
_SECONDS_FOR_SPARES_TO_HEAR = 1.5


class JobOver(Exception):
    """The others have ended the job while this host waited to join."""

    def __init__(self, status: int) -> None:
        self.status = status


class Rendezvous:
    def __init__(self, cluster: Cluster, name: str, seconds: float) -> None:
        self._cluster = cluster
        self._name = name
        self._seconds = min(seconds, MOST_SECONDS_TO_MEET)
        self._place = f"{cluster.host}:{cluster.port}"
        self._handler: DynamicRendezvousHandler | None = None
        self._server = self._serve()
        # With sharing, a host that joins later waits for an address that nobody sends again.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)

    def _serve(self) -> dist.TCPStore | None:
        host = self._cluster.host
        port = self._cluster.port
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        except (OSError, UnicodeError) as error:
            raise InputError(f"--rendezvous: cannot find the host {host}: {error}.") from None
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((address[0], 0))  # It fails on any other host.
            return start_store_server(host, port, _STORE_TIMEOUT, is_local=True)
        return None  # Or another launcher on this host was first.

    def next_round(self, ranks: int, signals: LauncherSignals) -> Peers:
        """In a thread, so that signals are seen even while a link is cut."""
        found = Future[Peers]()

        def meet() -> None:
            try:
                found.set_result(self._keep_trying(ranks))
            except Exception as error:
                found.set_exception(error)

        threading.Thread(target=meet, name="oarlock-rendezvous", daemon=True).start()
        while not wait([found], 0.1).done:
            if signals.first:
                raise Stopped(signals.first)
        return found.result()

    def _keep_trying(self, ranks: int) -> Peers:
        """A spare waits for as long as the rendezvous answers."""
        end = time.monotonic() + self._seconds
        problem = ""
        while time.monotonic() < end:
            try:
                return self._meet(ranks)
            except rendezvous.RendezvousTimeoutError:
                break
            except (OSError, RuntimeError, rendezvous.RendezvousError) as error:
                if isinstance(error, rendezvous.RendezvousConnectionError):
                    end = time.monotonic() + self._seconds
                problem = f" The last error was: {error}"
                self.forget()
                time.sleep(1)
        raise OarlockError(
            f"After {self._seconds:g} s, this host has not met the {self._cluster.least} that the "
            f"job needs, at {self._place}. All must reach that port, and have the same --nnodes "
            f"and the same name for --out.{problem}"
        )

    def _meet(self, ranks: int) -> Peers:
        cluster = self._cluster
        if self._handler is None:
            # PyTorch would fill the screen with each failure to connect.
            with socket.create_connection((cluster.host, cluster.port), 2) as probe:
                self._address = probe.getsockname()[0]
            self._store = dist.TCPStore(cluster.host, cluster.port, timeout=_STORE_TIMEOUT)
            self._handler = DynamicRendezvousHandler.from_backend(
                self._name,
                self._store,
                C10dRendezvousBackend(self._store, self._name),
                cluster.least,
                cluster.most,
                socket.gethostname(),
                RendezvousTimeout(join=timedelta(seconds=self._seconds), last_call=_LAST_CALL),
            )
        handler = self._handler
        try:
            met = handler.next_rendezvous()
        except (rendezvous.RendezvousClosedError, rendezvous.RendezvousGracefulExitError):
            raise JobOver(int(self._store.get(f"{self._name}/status"))) from None
        store: Any = met.store
        name = store.compare_set("name", "", os.urandom(8).hex()).decode()
        note = HostStatus(ranks, self._server is not None, address=self._address)
        peers = RemotePeers(note, store, met.rank, met.world_size, handler.num_nodes_waiting)
        peers.variables = {"MASTER_ADDR": cluster.host, "MASTER_PORT": str(cluster.port)}
        peers.variables |= {launchers.ROUND: name, **_interface(peers)}
        return peers

    def forget(self) -> None:
        """Its connection may be stuck, so the next round makes a new one."""
        handler = self._handler
        self._handler = None
        if handler is not None:
            threading.Thread(target=compat.stop_heartbeats, args=[handler], daemon=True).start()

    def close(self, status: int) -> None:
        """Tells the hosts that are waiting to join, who would otherwise wait on."""
        if self._server is not None and self._handler is not None:
            self._server.set(f"{self._name}/status", str(status))
            self._handler.shutdown()
            time.sleep(_SECONDS_FOR_SPARES_TO_HEAR)


def _interface(peers: Peers) -> dict[str, str]:
    """gloo would go by this host's name, which many systems give an address on loopback."""
    others = [note.address for note in peers.notes if note is not peers.notes[peers.index]]
    towards = next((other for other in others if not other.startswith("127.")), None)
    own = peers.notes[peers.index].address
    name = interface_towards(towards or own)
    return {"GLOO_SOCKET_IFNAME": name} if name and "GLOO_SOCKET_IFNAME" not in os.environ else {}
