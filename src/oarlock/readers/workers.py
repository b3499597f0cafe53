"""A reader's worker processes, which load the samples that trainers request.

They are processes because threads would share the global random generators, and the GIL. gRPC does
not survive a fork, so a supervisor process is forked before gRPC starts. The supervisor forks the
workers, and replaces any that die.

Each request gets a socket pair of its own. The server puts one end of it on a shared queue, from
which whichever worker is free takes it.
"""

import contextlib
import dataclasses
import faulthandler
import gc
import logging
import multiprocessing
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch

from oarlock import wire
from oarlock.data.cutting import BatchCutter
from oarlock.data.dependence import FIRST_POSITIONS, declares_state, find_state
from oarlock.data.facts import pack_facts
from oarlock.data.fingerprint import compute_fingerprint, digests_by_position
from oarlock.data.sources import DataSource, IndexedSource
from oarlock.data.traits import Traits, try_batch_code
from oarlock.distributed.child_processes import exit_with_parent
from oarlock.errors import InputError
from oarlock.readers.protocol import Outcome, ReaderRequest
from oarlock.wire import LENGTH_BYTES

log = logging.getLogger(__name__)

# Returns the pieces of the encoded answer to a request.
Handle = Callable[[ReaderRequest], list[memoryview]]

# The pause before a dead worker is replaced, so that workers which die at once do not spin.
_RESTART_SECONDS = 0.05


def encode_failure(outcome: Outcome, text: str = "") -> list[memoryview]:
    """Returns the pieces of an answer that has no content."""
    return wire.encode([outcome, text, None]) + wire.encode(None)


class RequestHandler:
    """Answers requests from the datasets. It is made in the reader, and runs in the workers.

    Args:
        sources: The datasets by their keys. They must be map-style, and have no state.
        facts: The training dataset's facts.
    """

    def __init__(self, sources: Mapping[str, DataSource], facts: Mapping[str, Any]) -> None:
        for key, source in sources.items():
            if not isinstance(source, IndexedSource):
                raise InputError(
                    f"{key}: a reader cannot serve a stream, because any reader must be able to "
                    "give any position. Give the dataset __len__ and __getitem__."
                )
        train = sources["data.train"]
        for key, owner in {"data.train": train.dataset, "data.collate": train.collate}.items():
            if declares_state(owner):
                raise InputError(
                    f"{key}: it has a state_dict, and readers keep no state. Make each sample "
                    "depend only on its index and the global generators, or load it locally."
                )
        self._sources = sources
        self._cutters = {key: BatchCutter(source) for key, source in sources.items()}
        self._facts = facts
        self._depends_on = {
            key: find_state(source, FIRST_POSITIONS, has_workers=True, is_wary=True)
            for key, source in sources.items()
        }

    def handle(self, request: ReaderRequest) -> list[memoryview]:
        """Returns the pieces of the encoded answer. An error in the dataset becomes an answer."""
        try:
            digests, content = self._load(request)
            return wire.encode(["done", "", digests]) + wire.encode(content)
        except InputError as error:
            outcome: Outcome = "refused"
            text = str(error)
        except (Exception, SystemExit) as error:
            outcome = "unreadable" if isinstance(error, OSError) else "raised"
            text = traceback.format_exc().rstrip()
        log.warning("Could not give %s.\n%s", request, text)
        return encode_failure(outcome, text)

    def _load(self, request: ReaderRequest) -> tuple[dict[int, str] | None, object]:
        """Returns the hashes of a batch's samples if they were asked for, and the content."""
        if request.want == "facts":
            return None, pack_facts(self._facts, request.facts)
        if request.want == "outlines":
            return None, {
                key: {
                    "size": source.size,
                    "parts": list(source.parts),
                    "fingerprint": compute_fingerprint(source),
                }
                for key, source in self._sources.items()
            }
        cutter = self._cutters[request.key]
        if request.want == "traits" and request.split:
            traits = Traits()
            if cutter.source.has_batch_code and request.split.is_cut:
                traits, cutter.rows = try_batch_code(cutter.source, request.split.size)
            traits.depends_on = self._depends_on[request.key]
            return None, dataclasses.asdict(traits)
        digests: dict[int, str] = {}

        def observe(positions: range, samples: object) -> None:
            if request.with_digests:
                digests.update(digests_by_position(positions, samples))

        cutter.source.observe = observe
        cutter.cut = request.cut
        positions = range(request.start, request.start + request.size)
        return digests, cutter.read(positions, request.parts or [positions], request.split)


class ReaderWorkers:
    """Starts `count` worker processes that call `handle`. Create this before gRPC starts."""

    def __init__(self, handle: Handle, count: int) -> None:
        self.count = count
        self._queue, workers_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        with workers_end:
            self._supervisor = _fork(_supervise, handle, count, workers_end)

    def request(self, request: ReaderRequest) -> memoryview:
        """Sends a request to a free worker, and returns its encoded answer. It is thread-safe.

        Raises:
            OSError: The worker died, or (as `TimeoutError`) did not answer in time.
        """
        connection, workers_end = socket.socketpair()
        with connection:
            with workers_end:
                socket.send_fds(self._queue, [b"?"], [workers_end.fileno()])
            connection.settimeout(request.seconds)
            connection.sendall(request.model_dump_json().encode())
            connection.shutdown(socket.SHUT_WR)
            length = int.from_bytes(_receive_exactly(connection, LENGTH_BYTES), "little")
            return _receive_exactly(connection, length)

    def wait_for_exit(self, within: float) -> bool:
        """Waits at most `within` seconds for the supervisor to exit, and returns whether it has."""
        self._supervisor.join(within)
        return not self._supervisor.is_alive()

    def close(self) -> None:
        """Ends the supervisor, and with it the workers."""
        self._supervisor.terminate()
        if not self.wait_for_exit(within=3):
            self._supervisor.kill()
            self._supervisor.join()


def _receive_exactly(connection: socket.socket, length: int) -> memoryview:
    buffer = np.empty(length, np.uint8).data
    unfilled = buffer
    while unfilled.nbytes:
        received = connection.recv_into(unfilled)
        if not received:
            raise ConnectionResetError
        unfilled = unfilled[received:]
    return buffer


def _fork(function: Callable[..., None], *arguments: object) -> BaseProcess:
    # The process is not a daemon, because a daemon may not start processes of its own.
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def _supervise(handle: Handle, count: int, queue: socket.socket) -> None:
    """Runs in the supervisor process, and keeps `count` workers alive until it is terminated."""
    # Ctrl-C also reaches the reader's main process, which then ends the supervisor.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    exit_with_parent()
    gc.freeze()  # A garbage collection over the inherited objects would copy all their pages.
    try:
        while True:
            for _ in range(count - len(multiprocessing.active_children())):
                _fork(_run_worker, handle, queue)
            workers = multiprocessing.active_children()
            # The wait has a timeout, because a process that a dead worker had started can keep the
            # worker's sentinel open, so that `wait` would not notice the death.
            timeout = 1 if len(workers) == count else 0
            wait([worker.sentinel for worker in workers], timeout)
            time.sleep(_RESTART_SECONDS)
            for worker in workers:
                if worker.exitcode is not None:
                    log.warning("A worker ended with status %d, and is replaced.", worker.exitcode)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for worker in multiprocessing.active_children():
            worker.kill()


def _run_worker(handle: Handle, queue: socket.socket) -> None:
    """Runs in a worker process, and serves the connections that it takes from the queue."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()
    faulthandler.enable(2)
    torch.set_num_threads(1)  # As in PyTorch's own workers: OpenMP's threads do not survive a fork.
    while True:
        _, (descriptor,), _, _ = socket.recv_fds(queue, 1, 1)
        # The server may have given up on this request, or be stopping.
        with contextlib.suppress(OSError), socket.socket(fileno=descriptor) as connection:
            connection.set_inheritable(False)
            _serve_connection(handle, connection)


def _serve_connection(handle: Handle, connection: socket.socket) -> None:
    """Reads one request, and writes the length of its answer and then the answer."""
    with connection.makefile("rwb", buffering=1 << 16) as stream:
        text = stream.read()
        if not text:
            return
        request = ReaderRequest.model_validate_json(text)
        # A worker that is stuck prints its stack and exits, which makes room for a new one.
        faulthandler.dump_traceback_later(request.seconds, file=2, exit=True)
        pieces = handle(request)
        faulthandler.cancel_dump_traceback_later()
        stream.write(sum(piece.nbytes for piece in pieces).to_bytes(LENGTH_BYTES, "little"))
        stream.writelines(pieces)
