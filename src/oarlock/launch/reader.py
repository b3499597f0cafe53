"""Runs `oarlock reader`: a process that serves a run's datasets to trainers on other hosts.

This module builds the datasets from the settings. The server and its workers are in `readers`.
"""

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


def serve_reader(settings: Settings, endpoint: Endpoint, count: int | None) -> NoReturn:
    """Serves the data until a signal arrives, with `count` workers or else one for each core."""
    endpoint.check_port()
    settings = single_process_settings(settings)
    # The identity hashes the source files. It is taken before the datasets are built, which may
    # take hours, so that a file edited meanwhile is not mistaken for the code that is running.
    identity = DataIdentity.from_settings(settings)
    data = Datasets(settings, Mesh(settings))
    sources = {loader.source.key: loader.source for loader in data.loaders.values()}
    workers = ReaderWorkers(RequestHandler(sources, data.facts).handle, count or cores_per_rank())
    with contextlib.closing(workers):
        info = _reader_info(identity, workers)
        server = ReaderServer(endpoint, info, workers)
        try:
            if not endpoint.is_local and not endpoint.tls:
                log.warning("Without --certificate, the data travels unencrypted.")
            sizes = (f"{key} ({dataset.size:,} samples)" for key, dataset in info.datasets.items())
            log.info(
                "Serving %s with %d worker%s at %s",
                " and ".join(sizes),
                workers.count,
                "s" if workers.count > 1 else "",
                endpoint.address(server.port),
            )
            # The waits are short, because a signal may go to one of gRPC's threads, and Python runs
            # its handler only when this thread wakes.
            while not workers.wait_for_exit(within=0.2):
                pass
            raise OarlockError("The process that keeps this reader's workers has ended.")
        finally:
            _stop(server, workers)


def _reader_info(identity: DataIdentity, workers: ReaderWorkers) -> ReaderInfo:
    """Returns what the reader tells trainers about itself and its datasets.

    The fingerprints are computed in a worker, because that reads samples. If a dataset opened a
    file in this process at its first read, forked workers could end up sharing that open file.
    """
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
    """Stops the workers and the server, and ends the process if the server takes too long."""
    server.is_stopping = True
    workers.close()
    shutdown = threading.Thread(target=server.shutdown, daemon=True)
    shutdown.start()
    shutdown.join(_SECONDS_TO_STOP)
    if shutdown.is_alive():
        # gRPC is waiting for a frozen trainer to take its answer. An ordinary exit would block on
        # the same wait, so the process exits directly.
        error = sys.exception()
        os._exit(error.code if isinstance(error, SystemExit) and type(error.code) is int else 1)
