"""Makes the ranks agree on what their datasets hold, and on how the batches have to be read."""

import functools
import itertools
import logging
import operator
import socket
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from oarlock.data.cutting import cannot_cut_error
from oarlock.data.digest import Digest, Fingerprint
from oarlock.data.fingerprint import compute_fingerprint, describe_difference
from oarlock.data.loader import BatchLoader
from oarlock.data.one_process import as_one_process, noting_questions
from oarlock.data.sources import DataSource
from oarlock.data.streams import StreamSource
from oarlock.data.traits import Traits, examine
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError
from oarlock.readers.loader import RemoteSource

log = logging.getLogger(__name__)

_opening_numbers = itertools.count()


def agree_on_traits(loader: BatchLoader, mesh: Mesh, needs_lengths: bool) -> Traits:
    """Tries a dataset on each rank that has opened it, and returns what any of them has found.

    All ranks call this together. It refuses data that cannot give the batches of one process.
    With `needs_lengths`, it finds out whether the samples' lengths vary even if no batch is cut.
    """
    source = loader.source
    split = loader.batch_split
    is_stream = isinstance(source, StreamSource)
    own = Traits(is_stream=is_stream)
    first_samples = None
    with mesh.sync_errors():
        if isinstance(source, StreamSource):
            source.keep_first(split.size)
        if is_stream and mesh.size > 1:
            first_samples = _outline(loader)
        if isinstance(source, RemoteSource):
            own = source.traits(split) if mesh.is_main else own
        elif source.dataset is not None and (
            split.may_be_cut or loader.has_workers or needs_lengths
        ):
            own, loader.cutter.rows = examine(source, split, loader.has_workers, needs_lengths)
    own.is_read_in_parts = source.is_read_in_parts
    by_rank = mesh.all_gather_object((asdict(own), first_samples, source.key))
    traits = functools.reduce(operator.or_, (Traits(**each) for each, _, _ in by_rank))
    key = by_rank[0][2]

    for rank, (_, theirs, _) in enumerate(by_rank):
        if _differ(by_rank[0][1], theirs):
            raise InputError(
                f"{key}: the stream yields other samples on rank {rank} than on rank 0. Oarlock "
                "divides each batch among the ranks itself, so samples would be lost. Remove what "
                "splits or seeds the stream by rank, or look the rank up inside the dataset's own "
                "__init__ or __iter__, where Oarlock presents rank 0 of 1. If the stream is "
                "random, draw from the global generators or give it a fixed seed."
            )
    if traits.depends_on and isinstance(source, RemoteSource):
        message = (
            f"{key}: its batches depend on what was read before, through {traits.depends_on}, and "
            "readers keep no state. Make each sample depend only on its index and the global "
            "generators, or load it locally."
        )
    elif traits.unmet_need and split.may_be_cut:
        message = str(cannot_cut_error(source, traits.unmet_need, traits.why_uncuttable))
    else:
        message = ""
    # Only the first rank is sure to have the source.
    if traits.depends_on or traits.unmet_need:
        message = mesh.broadcast_object(message)
    if message:
        raise InputError(message)
    return traits


def open_unsplit(
    mesh: Mesh,
    open_datasets: Callable[[], None] | None,
    loaders: Callable[[], Sequence[BatchLoader]],
) -> None:
    """Builds the datasets, and builds them again as one process if they have split by rank.

    All ranks call this together. A constructor that asks for its rank only to download or to log is
    not called again, because its data is the same as that of the other ranks.

    Args:
        mesh: The mesh, which has several ranks.
        open_datasets: Builds the datasets and their loaders. It is None on a rank that is not to.
        loaders: Returns this rank's loaders, or none if it has not opened the datasets.
    """
    asked: set[str] = set()
    questions = noting_questions(asked, f"oarlock/datasets/{next(_opening_numbers)}")

    def open_as_this_rank() -> None:
        assert open_datasets is not None
        try:
            with questions:
                open_datasets()
        except InputError:
            if "size" not in asked:  # Otherwise this rank's share may just be empty.
                raise

    def reopen() -> None:
        assert open_datasets is not None
        with as_one_process():
            open_datasets()
        for loader in loaders():
            loader.source.context = as_one_process()

    mesh.run_local_main_first(open_as_this_rank if open_datasets else None)
    has_stream = any(isinstance(loader.source, StreamSource) for loader in loaders())
    may_split = "size" in asked or (has_stream and "rank" in asked)
    if any(mesh.all_gather_object(may_split)):
        _reopen_where_different(mesh, loaders, reopen if may_split else None)


def _reopen_where_different(
    mesh: Mesh, loaders: Callable[[], Sequence[BatchLoader]], reopen: Callable[[], None] | None
) -> None:
    """Calls `reopen` on the ranks that pass it, unless all ranks have the same data as they are."""

    def outlines() -> list[Fingerprint | None]:
        return [_outline(loader) for loader in loaders()]

    def differ(one: list[Any], other: list[Any]) -> bool:
        return len(one) != len(other) or any(map(_differ, one, other))

    with mesh.sync_errors():
        own = outlines()
    by_rank = mesh.all_gather_object(own if own or reopen else None)
    first, *others = [theirs for theirs in by_rank if theirs is not None]
    if first and others and not any(differ(first, theirs) for theirs in others):
        return
    with mesh.sync_errors():
        if mesh.is_main and reopen:
            log.info("The data depends on the rank, and so is built again as in one process.")
            reopen()
    should_reopen = differ(mesh.run_on_main(outlines), own) and reopen and not mesh.is_main
    # Each takes itself for rank 0 and may write files as such, so a host's ranks take turns.
    hosts = mesh.all_gather_object(socket.gethostname() if should_reopen else None)
    own_turn = hosts[: mesh.rank].count(hosts[mesh.rank])
    for turn in range(max(map(hosts.count, filter(None, hosts)), default=0)):
        with mesh.sync_errors():
            if reopen and should_reopen and turn == own_turn:
                reopen()


def _outline(loader: BatchLoader) -> Fingerprint | None:
    """Returns a fingerprint of a dataset, which for a stream is that of its first batch."""
    size = loader.batch_split.size

    def compute(source: DataSource) -> Fingerprint:
        if not isinstance(source, StreamSource):
            return compute_fingerprint(source, in_full=False)
        digest = Digest()
        for sample in source.first_samples(size):
            digest.add(sample)
        return {"size": source.size, **digest.summary()}

    if loader.source.dataset is None:
        return None
    try:
        if isinstance(loader.source, StreamSource):
            loader.source.keep_first(size)
        return loader.run_without_trace(compute)
    except InputError:  # A rank's share of a stream may be empty.
        return {"size": 0}


def _differ(one: Fingerprint | None, other: Fingerprint | None) -> bool:
    return one is not None and other is not None and bool(describe_difference(one, other))
