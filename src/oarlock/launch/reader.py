"""Runs a reader, until a signal ends it."""

import contextlib
import logging
import os
import secrets
import sys
import threading
from typing import NoReturn

from oarlock import wire
from oarlock.distributed.devices import cores_per_rank
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.data_only import single_process_settings
from oarlock.engine.building.datasets import Datasets
from oarlock.errors import InputError, OarlockError
from oarlock.readers.endpoint import Endpoint
from oarlock.readers.identity import DataIdentity
from oarlock.readers.protocol import ReaderInfo, ReaderRequest
from oarlock.readers.server import ReaderServer
from oarlock.readers.workers import ReaderWorkers, RequestHandler
from oarlock.settings import Settings

log = logging.getLogger(__name__)

_SECONDS_TO_STOP = 3


def serve_reader(settings: Settings, listening: Endpoint, count: int | None) -> NoReturn:
    listening.check_port()
    settings = single_process_settings(settings)
    identity = DataIdentity.from_settings(
        settings
    )  # Now, while the files hold the code that was imported.
    data = Datasets(settings, Mesh(settings))
    sources = {"data.train": data.train_loader.source}
    if data.has_validation:
        sources["data.validation"] = data.validation_loader.source
    workers = ReaderWorkers(RequestHandler(sources, data.facts).handle, count or cores_per_rank())
    with contextlib.closing(workers):
        greeting = _greeting(identity, workers)
        server = ReaderServer(listening, greeting, workers)
        try:
            if not listening.is_local and not listening.tls:
                log.warning("Without --certificate, the data travels unencrypted.")
            sizes = (f"{key} ({each.size:,} samples)" for key, each in greeting.datasets.items())
            log.info(
                "Serving %s with %d worker%s at %s",
                *(" and ".join(sizes), workers.count, "s" * (workers.count > 1)),
                listening.address(server.port),
            )
            # Briefly, because one of gRPC's threads may take a signal that this one must handle.
            while not workers.wait_for_exit(within=0.2):
                pass
            raise OarlockError("The process that keeps this reader's workers has ended.")
        finally:
            _stop(server, workers)


def _greeting(identity: DataIdentity, workers: ReaderWorkers) -> ReaderInfo:
    """A worker reads the fingerprints, or all would share any file that the dataset then opens."""
    try:
        answer = wire.WireDecoder([workers.request(ReaderRequest(want="outlines"))])
    except OSError:
        raise OarlockError("A worker died while it read the first samples.") from None
    outcome, _, _ = answer.decode_next()
    if outcome != "done":
        kind = InputError if outcome == "refused" else OarlockError
        raise kind("The first samples cannot be read, for the reason above.")
    return ReaderInfo(
        identity=identity,
        datasets=answer.decode_next(),
        workers=workers.count,
        instance=secrets.token_hex(8),
    )


def _stop(server: ReaderServer, workers: ReaderWorkers) -> None:
    server.is_stopping = True
    workers.close()
    stopping = threading.Thread(target=server.shutdown, daemon=True)
    stopping.start()
    stopping.join(_SECONDS_TO_STOP)
    if (
        stopping.is_alive()
    ):  # gRPC waits for a frozen trainer to take its answer, and so would exit.
        ending = sys.exception()
        os._exit(ending.code if isinstance(ending, SystemExit) and type(ending.code) is int else 1)
