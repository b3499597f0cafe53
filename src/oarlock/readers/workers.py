"""Answers one request from the datasets, in one of a reader's workers.

A reader's worker processes. Threads would share the global generators, and one core.

A keeper forks them, and replaces those that die. It is itself forked before gRPC starts, which
does not survive a fork. Each request is a socket of its own, passed to whichever worker is free.
"""

import contextlib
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
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from oarlock import wire
from oarlock.data import facts
from oarlock.data.fingerprint import compute_fingerprint, digests_by_position
from oarlock.data.sources import DataSource, IndexedSource
from oarlock.distributed.child_processes import exit_with_parent
from oarlock.errors import InputError
from oarlock.readers.protocol import Outcome, ReaderRequest
from oarlock.wire import LENGTH_BYTES

log = logging.getLogger(__name__)


def reply(outcome: Outcome, text: str = "") -> list[memoryview]:
    return wire.encode([outcome, text, None]) + wire.encode(None)


def _has_state(item: Any) -> bool:
    is_declared = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
    return is_declared and (not isinstance(item, Module) or bool(item.state_dict()))


class RequestHandler:
    def __init__(self, sources: Mapping[str, DataSource], published: Mapping[str, Any]) -> None:
        for key, source in sources.items():
            if not isinstance(source, IndexedSource):
                raise InputError(
                    f"{key}: a reader cannot serve a stream, because any reader must be able to "
                    "give any position. Give the dataset __len__ and __getitem__."
                )
        train = sources["data.train"]
        for key, item in {"data.train": train.dataset, "data.collate": train.collate}.items():
            if _has_state(item):
                raise InputError(
                    f"{key}: it has a state_dict, and readers keep no state. Make each sample "
                    "depend only on its index and the global generators, or load it locally."
                )
        self._sources = sources
        self._facts = published

    def handle(self, request: ReaderRequest) -> list[memoryview]:
        """An outcome with its text and notes, and then the content."""
        try:
            notes, content = self._answer(request)
            return wire.encode(["done", "", notes]) + wire.encode(content)
        except InputError as error:
            outcome: Outcome = "refused"
            text = str(error)
        except (Exception, SystemExit) as error:
            outcome = "unreadable" if isinstance(error, OSError) else "raised"
            text = traceback.format_exc().rstrip()
        log.warning("Could not give %s.\n%s", request, text)
        return reply(outcome, text)

    def _answer(self, request: ReaderRequest) -> tuple[Any, Any]:
        if request.want == "facts":
            return None, facts.pack_facts(self._facts, request.facts)
        if request.want == "outlines":
            return None, {
                key: {
                    "size": each.size,
                    "parts": list(each.parts),
                    "fingerprint": compute_fingerprint(each),
                }
                for key, each in self._sources.items()
            }
        source = self._sources[request.key]
        digests = list[str]()

        def observe(positions: range, samples: Any) -> None:
            if request.with_digests:
                digests.extend(digests_by_position(positions, samples).values())

        source.observe = observe
        return digests, source.read(range(request.start, request.start + request.size))


Answer = Callable[[ReaderRequest], list[memoryview]]

_SECONDS_BETWEEN_STARTS = 0.05


class ReaderWorkers:
    def __init__(self, answer: Answer, count: int) -> None:
        self.count = count
        self._queue, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        with theirs:
            self._keeper = _forked(_keep, answer, count, theirs)

    def request(self, request: ReaderRequest) -> memoryview:
        """Any thread may. It raises TimeoutError, or another OSError if the worker dies."""
        mine, theirs = socket.socketpair()
        with mine:
            with theirs:
                socket.send_fds(self._queue, [b"?"], [theirs.fileno()])
            mine.settimeout(request.seconds)
            mine.sendall(request.model_dump_json().encode())
            mine.shutdown(socket.SHUT_WR)
            return _received(mine, int.from_bytes(_received(mine, LENGTH_BYTES), "little"))

    def wait_for_exit(self, within: float) -> bool:
        self._keeper.join(within)
        return not self._keeper.is_alive()

    def close(self) -> None:
        self._keeper.terminate()
        if not self.wait_for_exit(within=3):
            self._keeper.kill()
            self._keeper.join()


def _received(connection: socket.socket, count: int) -> memoryview:
    whole = rest = np.empty(count, np.uint8).data
    while rest.nbytes:
        if not (count := connection.recv_into(rest)):
            raise ConnectionResetError
        rest = rest[count:]
    return whole


def _forked(function: Callable[..., None], *arguments: Any) -> Any:
    # Not a daemon, which could start no process of its own.
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def _keep(answer: Answer, count: int, queue: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The reader gets it too, and ends the rest.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    exit_with_parent()
    gc.freeze()  # Searching what the fork inherited would copy every page of it.
    try:
        while True:
            for _ in range(count - len(multiprocessing.active_children())):
                _forked(_work, answer, queue)
            workers = multiprocessing.active_children()
            # Not for ever: a dead worker's own children keep its sentinel open.
            wait([worker.sentinel for worker in workers], 1 if len(workers) == count else 0)
            time.sleep(_SECONDS_BETWEEN_STARTS)
            for worker in workers:
                if worker.exitcode is not None:
                    log.warning("A worker ended with status %d, and is replaced.", worker.exitcode)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for worker in multiprocessing.active_children():
            worker.kill()


def _work(answer: Answer, queue: socket.socket) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()
    faulthandler.enable(2)
    torch.set_num_threads(1)  # As in PyTorch's own workers: OpenMP's threads do not survive a fork.
    while True:
        _, (descriptor,), _, _ = socket.recv_fds(queue, 1, 1)
        # The reader may have given up on this request, or be ending.
        with contextlib.suppress(OSError), socket.socket(fileno=descriptor) as connection:
            connection.set_inheritable(False)
            _serve(answer, connection)


def _serve(answer: Answer, connection: socket.socket) -> None:
    with connection.makefile("rwb", buffering=1 << 16) as stream:
        if not (text := stream.read()):
            return
        request = ReaderRequest.model_validate_json(text)
        # One that is stuck shows where, and makes room for a new worker.
        faulthandler.dump_traceback_later(request.seconds, file=2, exit=True)
        pieces = answer(request)
        faulthandler.cancel_dump_traceback_later()
        stream.write(sum(piece.nbytes for piece in pieces).to_bytes(LENGTH_BYTES, "little"))
        stream.writelines(pieces)
