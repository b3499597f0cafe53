"""Finds the other hosts through torchrun's elastic rendezvous, at each start and restart."""

import contextlib
import logging
import os
import socket
import threading
import time
from concurrent.futures import Future, wait
from datetime import timedelta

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
from oarlock.launch.cluster import MAX_RENDEZVOUS_SECONDS, Cluster
from oarlock.launch.peers import SECONDS_UNTIL_LOST, HostStatus, Peers, RemotePeers
from oarlock.launch.signals import LauncherSignals

# Once the least number of hosts has arrived, the rendezvous waits this long for more.
_LAST_CALL = timedelta(seconds=5)
_STORE_TIMEOUT = timedelta(seconds=2 * SECONDS_UNTIL_LOST)
_SECONDS_FOR_SPARES_TO_HEAR = 1.5


class JobEnded(Exception):
    """The other hosts have ended the job, with exit `status`, while this one waited to join."""

    def __init__(self, status: int) -> None:
        self.status = status


class Rendezvous:
    """This host's connection to the rendezvous. On `cluster.host`, it also runs the TCP store.

    Args:
        name: The job's name, which must be the same on all hosts.
        seconds: How long to wait for enough hosts in each round.
    """

    def __init__(self, cluster: Cluster, name: str, seconds: float) -> None:
        self._cluster = cluster
        self._name = name
        self._timeout_seconds = min(seconds, MAX_RENDEZVOUS_SECONDS)
        self._handler: DynamicRendezvousHandler | None = None
        self._server = self._start_server()
        # By default, PyTorch's rendezvous shares one TCP store with the ranks, and announces its
        # address only once. A host that joined later would wait for that address for ever.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)

    def next_round(self, ranks: int, signals: LauncherSignals) -> Peers:
        """Waits until enough hosts have met, and returns them. This host offers `ranks` ranks."""
        result = Future[Peers]()

        def join() -> None:
            try:
                result.set_result(self._join_with_retries(ranks))
            except Exception as error:
                result.set_exception(error)

        # A thread does the waiting, so that a signal is seen even while a link is cut.
        threading.Thread(target=join, name="oarlock-rendezvous", daemon=True).start()
        while not wait([result], 0.1).done:
            if signals.received:
                raise Stopped(signals.received)
        return result.result()

    def disconnect(self) -> None:
        """Abandons the connection, which may be stuck. The next round makes a new one."""
        handler = self._handler
        self._handler = None
        if handler is not None:
            threading.Thread(target=compat.stop_heartbeats, args=[handler], daemon=True).start()

    def close(self, status: int) -> None:
        """Gives the job's exit status to the hosts that wait to join, so that they end too."""
        if self._server is not None and self._handler is not None:
            self._server.set(f"{self._name}/status", str(status))
            self._handler.shutdown()
            time.sleep(_SECONDS_FOR_SPARES_TO_HEAR)

    def _start_server(self) -> dist.TCPStore | None:
        """Starts the TCP store, if `cluster.host` is this host and the port is free.

        It returns None otherwise, as when another launcher on this host already runs the store.
        """
        host = self._cluster.host
        port = self._cluster.port
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        except (OSError, UnicodeError) as error:
            raise InputError(f"--rendezvous: cannot find the host {host}: {error}.") from None
        with contextlib.suppress(OSError), socket.socket(family) as probe:
            probe.bind((address[0], 0))  # This fails unless the address is one of this host's.
            return start_store_server(host, port, _STORE_TIMEOUT, is_local=True)
        return None

    def _join_with_retries(self, ranks: int) -> Peers:
        """Joins the next round, and reconnects after errors until the time is up."""
        deadline = time.monotonic() + self._timeout_seconds
        last_error = ""
        while time.monotonic() < deadline:
            try:
                return self._join(ranks)
            except rendezvous.RendezvousTimeoutError:
                break
            except (OSError, RuntimeError, rendezvous.RendezvousError) as error:
                # This error means that a working connection was lost. A spare host may have been
                # waiting on that connection for longer than the timeout, so the timeout starts
                # again.
                if isinstance(error, rendezvous.RendezvousConnectionError):
                    deadline = time.monotonic() + self._timeout_seconds
                last_error = f" The last error was: {error}"
                self.disconnect()
                time.sleep(1)
        cluster = self._cluster
        raise OarlockError(
            f"After {self._timeout_seconds:g} s, this host has not met the {cluster.min_hosts} "
            f"that the job needs, at {cluster.host}:{cluster.port}. All must reach that port, and "
            f"have the same --nnodes and the same name for --out.{last_error}"
        )

    def _join(self, ranks: int) -> Peers:
        handler = self._handler
        if handler is None:
            handler = self._connect()
            self._handler = handler
        try:
            met = handler.next_rendezvous()
        except (rendezvous.RendezvousClosedError, rendezvous.RendezvousGracefulExitError):
            raise JobEnded(int(self._store.get(f"{self._name}/status"))) from None
        # The first host to get here chooses the name of the round.
        round_name = met.store.compare_set("name", "", os.urandom(8).hex()).decode()
        status = HostStatus(ranks, has_store=self._server is not None, address=self._own_address)
        peers = RemotePeers(status, met.store, met.rank, met.world_size, handler.num_nodes_waiting)
        peers.variables = {
            "MASTER_ADDR": self._cluster.host,
            "MASTER_PORT": str(self._cluster.port),
            launchers.ROUND: round_name,
            **_gloo_interface(peers),
        }
        return peers

    def _connect(self) -> DynamicRendezvousHandler:
        cluster = self._cluster
        # A plain socket tries first, because PyTorch fills the screen with each failure to connect.
        with socket.create_connection((cluster.host, cluster.port), 2) as probe:
            self._own_address = probe.getsockname()[0]
        self._store = dist.TCPStore(cluster.host, cluster.port, timeout=_STORE_TIMEOUT)
        return DynamicRendezvousHandler.from_backend(
            self._name,
            self._store,
            C10dRendezvousBackend(self._store, self._name),
            cluster.min_hosts,
            cluster.max_hosts,
            socket.gethostname(),
            RendezvousTimeout(join=timedelta(seconds=self._timeout_seconds), last_call=_LAST_CALL),
        )


def _gloo_interface(peers: Peers) -> dict[str, str]:
    """Returns the variable that makes gloo use the interface that leads to the other hosts.

    Without it, gloo goes by this host's name, which many systems resolve to a loopback address. The
    user's own value of the variable is kept.
    """
    addresses = [status.address for status in peers.statuses]
    own = addresses.pop(peers.index)
    target = next((address for address in addresses if not address.startswith("127.")), own)
    name = interface_towards(target)
    return {"GLOO_SOCKET_IFNAME": name} if name and "GLOO_SOCKET_IFNAME" not in os.environ else {}
