"""Writes checkpoints in the background, one at a time, and commits them.

`AsyncWriter.save` copies a snapshot to host memory, which is all that training has to wait for. A
thread on each rank then runs `_PendingCheckpoint.write_and_commit`:

1. Rank 0 prepares the store.
2. Every rank writes its own file, and reports to rank 0 what the file holds.
3. Rank 0 checks that it sees every file at its full size, and merges the reports into the manifest.
4. Rank 0 hands the manifest to `CheckpointStore.commit`. **This commits the checkpoint.**

No reader sees the new checkpoint before the commit, so after a crash the run resumes from the
previous checkpoint. `storage` explains how a folder and a bucket each make the commit atomic.
"""

import contextlib
import hashlib
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from oarlock.checkpoint.manifest import Chunk, Manifest, StoredTensor, per_rank_key, rank_file_name
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.staging import HostStager, StagedChunk
from oarlock.checkpoint.storage import CheckpointStore
from oarlock.distributed.mesh import Mesh
from oarlock.errors import OarlockError

_DtypeAndShape = tuple[torch.dtype, tuple[int, ...]]


class AsyncWriter:
    """Saves snapshots as checkpoints while training goes on.

    All ranks call `save` and `try_barrier` together. If a save fails in the background, the next
    call of any method raises its error.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._stager = HostStager(mesh)
        # Two threads cannot share a process group, so the writing thread gets its own.
        self._mesh = mesh.copy_for_thread()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def save(
        self,
        store: CheckpointStore,
        step: int,
        snapshot: Snapshot,
        wait: bool = False,
        before_commit: Callable[[], None] = lambda: None,
        after_commit: Callable[[], None] = lambda: None,
        earlier: int | None = None,
    ) -> None:
        """Copies a snapshot to host memory, and starts to write it as the checkpoint of `step`.

        Args:
            store: Where the checkpoint goes.
            step: The number of finished steps.
            snapshot: This rank's state. Its tensors may change as soon as this returns.
            wait: Whether to write in this thread, and return only after the commit.
            before_commit: Runs on the first rank, once every rank's file is written.
            after_commit: Runs on the first rank, once the checkpoint is committed.
            earlier: The step of the previous checkpoint, for the message if this save fails.
        """
        self.wait()  # The previous save may still be reading the staging buffer.
        pending = _PendingCheckpoint(self._mesh, store, step, snapshot, self._stager.fill(snapshot))

        def write() -> None:
            failure = f"Cannot save the checkpoint {store.path_of(step)}"
            try:
                other_run = self._other_owner_of(store)
                if other_run:
                    self._error = OarlockError(
                        f"{failure}: the run in {other_run} has taken {store.location} since this "
                        "one began. Give each run a checkpoint.path of its own."
                    )
                    return
                pending.write_and_commit(before_commit, after_commit)
            except Exception as error:
                message = f"{failure}: {error}"
                if earlier is not None and not pending.is_committed:
                    message += (
                        f"\nStep {earlier} is saved intact, and the same command resumes from it."
                    )
                self._error = OarlockError(message)

        if wait:
            write()
            self.wait()
        else:
            self._thread = threading.Thread(target=write, name="oarlock-save", daemon=True)
            self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        """Waits for the save in progress, for at most `seconds`, and raises its error if any."""
        if self._thread is not None:
            self._thread.join(seconds)
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """Raises the error of a save that has failed, once. This does not wait."""
        if self._error is not None:
            error = self._error
            self._error = None
            raise error

    def try_barrier(self, seconds: float) -> bool:
        """Waits for the save in progress, and then for all ranks to make this call.

        Returns False if some rank has not made the call within `seconds`.
        """
        self.wait()
        return self._mesh.try_barrier(seconds)

    def _other_owner_of(self, store: CheckpointStore) -> str | None:
        """Returns, on all ranks, the folder of a run that has taken over the store, or None."""
        return self._mesh.broadcast_object(store.taken_by() if self._mesh.is_main else None)


class RankReport(NamedTuple):
    """What a rank contributes to the manifest, once it has written its file.

    Attributes:
        tensors: The rank's tensors by key, each with only the chunks that this rank wrote.
        trees: The rank's nested state by key, already encoded as JSON values.
        file_size: The number of bytes in the rank's file, or 0 if it had nothing to write.
    """

    tensors: dict[str, StoredTensor]
    trees: dict[str, object]
    file_size: int


class _PendingCheckpoint:
    """One rank's share of a checkpoint that is in host memory, and is still to be written."""

    def __init__(
        self,
        mesh: Mesh,
        store: CheckpointStore,
        step: int,
        snapshot: Snapshot,
        staged_chunks: list[StagedChunk],
    ) -> None:
        self.is_committed = False
        self._mesh = mesh
        self._store = store
        self._step = step
        self._staged_chunks = staged_chunks
        self._metadata = snapshot.metadata
        self._trees = snapshot.trees
        # Training goes on changing the snapshot's tensors, so only their descriptions are kept.
        self._shared_tensors: dict[str, _DtypeAndShape] = {
            key: (shard.local.dtype, shard.shape) for key, shard in snapshot.shared.items()
        }
        self._own_tensors: dict[str, _DtypeAndShape] = {
            key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in snapshot.own.items()
        }

    def write_and_commit(
        self, before_commit: Callable[[], None], after_commit: Callable[[], None]
    ) -> None:
        """Writes every rank's file, and commits the checkpoint. All ranks call this together."""
        is_main = self._mesh.is_main
        try:
            with self._sync_errors():
                if is_main:
                    self._store.begin(self._step)
            stored_keys = self._deduplicate_own_tensors()
            with self._sync_errors():
                report = self._write_rank_file(stored_keys)
            reports = self._mesh.gather_object(report)
            with self._sync_errors():
                if is_main:
                    self._commit(reports, before_commit)
        except OarlockError:
            if is_main:
                # If the disk is full, this gives the space back.
                with contextlib.suppress(Exception):
                    self._store.remove_partial()
            raise
        self.is_committed = True
        with self._sync_errors():
            if is_main:
                after_commit()

    @contextlib.contextmanager
    def _sync_errors(self) -> Iterator[None]:
        """Waits for all ranks to run the block. Any exception on one of them is raised on all."""
        with self._mesh.sync_errors():
            try:
                yield
            except Exception as error:
                prefix = f"rank {self._mesh.rank}: " if self._mesh.size > 1 else ""
                raise OarlockError(f"{prefix}{error}") from error

    def _deduplicate_own_tensors(self) -> dict[str, str]:
        """Maps each key of `Snapshot.own` that this rank has to write to the key to store it under.

        The ranks compare hashes of the tensors. The lowest rank that has a tensor stores it under
        the unchanged key. A higher rank skips the tensor if its values are the same as the lowest
        rank's, and otherwise stores it under `per_rank_key`.
        """
        if self._mesh.size == 1:
            return {key: key for key in self._own_tensors}
        digests = self._hash_own_tensors()
        lower_ranks_digests = self._mesh.all_gather_object(digests)[: self._mesh.rank]
        stored_keys = {}
        for key, digest in digests.items():
            first_digest = next((other[key] for other in lower_ranks_digests if key in other), None)
            if first_digest is None:
                stored_keys[key] = key
            elif first_digest != digest:
                stored_keys[key] = per_rank_key(key, self._mesh.rank)
        return stored_keys

    def _hash_own_tensors(self) -> dict[str, bytes]:
        hashers = {
            key: hashlib.sha256(repr(dtype_and_shape).encode())
            for key, dtype_and_shape in self._own_tensors.items()
        }
        for staged in self._staged_chunks:
            if staged.is_own:
                hashers[staged.key].update(staged.bytes())
        return {key: hasher.digest() for key, hasher in hashers.items()}

    def _write_rank_file(self, stored_keys: dict[str, str]) -> RankReport:
        """Writes this rank's chunks. Of `Snapshot.own`, it writes only what `stored_keys` has."""
        descriptions = dict(self._shared_tensors)
        for key, stored_key in stored_keys.items():
            descriptions[stored_key] = self._own_tensors[key]
        tensors = {
            key: StoredTensor(dtype, shape, chunks=[])
            for key, (dtype, shape) in descriptions.items()
        }
        blocks = []
        file_size = 0
        for staged in self._staged_chunks:
            if staged.is_own and staged.key not in stored_keys:
                continue
            block = staged.bytes()
            chunk = Chunk(
                offsets=staged.offsets,
                sizes=tuple(staged.copy.shape),
                rank=self._mesh.rank,
                start=file_size,
                length=len(block),
                crc32=zlib.crc32(block),
            )
            key = stored_keys[staged.key] if staged.is_own else staged.key
            tensors[key].chunks.append(chunk)
            blocks.append(block)
            file_size += len(block)
        if blocks:
            self._store.write(self._step, rank_file_name(self._mesh.rank), blocks)
        return RankReport(tensors, self._trees, file_size)

    def _commit(self, reports: list[RankReport], before_commit: Callable[[], None]) -> None:
        """Checks every rank's file, and commits the checkpoint. Only the first rank calls this."""
        for rank, report in enumerate(reports):
            self._check_file_size(rank, report.file_size)
        manifest = self._build_manifest(reports)
        before_commit()
        self._store.commit(self._step, manifest.to_bytes())

    def _check_file_size(self, rank: int, expected_size: int) -> None:
        """Raises unless rank 0, which calls this, sees the file of `rank` at its full size.

        The check fails if the hosts do not share the folder, so that each wrote to its local disk.
        """
        if not expected_size:
            return
        with contextlib.suppress(FileNotFoundError):
            if self._store.written_size(self._step, rank_file_name(rank)) == expected_size:
                return
        raise OarlockError(
            f"the file that rank {rank} wrote is not here in full. All hosts must see the same "
            "folder: put --out or checkpoint.path on shared or object storage."
        )

    def _build_manifest(self, reports: list[RankReport]) -> Manifest:
        """Merges the ranks' reports into a manifest.

        A tree that differs from the lowest rank's tree of the same key goes under `per_rank_key`.
        """
        tensors: dict[str, StoredTensor] = {}
        trees: dict[str, object] = {}
        for rank, report in enumerate(reports):
            for key, tensor in report.tensors.items():
                merged = tensors.setdefault(key, StoredTensor(tensor.dtype, tensor.shape, []))
                merged.chunks += tensor.chunks
            for key, tree in report.trees.items():
                first_tree = trees.setdefault(key, tree)
                if first_tree != tree:
                    trees[per_rank_key(key, rank)] = tree
        return Manifest(self._metadata, tensors, trees, [report.file_size for report in reports])
