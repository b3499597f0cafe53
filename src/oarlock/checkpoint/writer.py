"""Writes checkpoints in the background, one at a time."""

import contextlib
import hashlib
import threading
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from oarlock.checkpoint.manifest import Chunk, Manifest, StoredTensor, data_file, own_key
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.staging import HostStager, StagedChunk
from oarlock.checkpoint.storage import CheckpointStore
from oarlock.distributed.mesh import Mesh
from oarlock.errors import OarlockError

Result = TypeVar("Result")
Forms = dict[str, tuple[torch.dtype, tuple[int, ...]]]


class AsyncWriter:
    """Every rank makes the same calls."""

    def __init__(self, mesh: Mesh) -> None:
        self._stage = HostStager(mesh)
        # The training thread's groups cannot be shared.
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
        """Returns once the state is copied. The two functions run on the first rank.

        `earlier` is the step of the last checkpoint, for the message if this one fails.
        """
        self.wait()  # The last save still needs the buffer.
        write = _Write(self._mesh, store, step, snapshot, self._stage.fill(snapshot))

        def run() -> None:
            failure = f"Cannot save the checkpoint {store.path_of(step)}"
            try:
                if other := self._mesh.broadcast_object(
                    store.taken_by() if self._mesh.is_main else None
                ):
                    self._error = OarlockError(
                        f"{failure}: the run in {other} has taken {store.location} since this one "
                        "began. Give each run a checkpoint.path of its own."
                    )
                else:
                    write.run(before_commit, after_commit)
            except Exception as error:
                intact = f"\nStep {earlier} is saved intact, and the same command resumes from it."
                advice = intact if earlier is not None and not write.is_committed else ""
                self._error = OarlockError(f"{failure}: {error}{advice}")

        if wait:
            run()
            self.wait()
        else:
            self._thread = threading.Thread(target=run, name="oarlock-save", daemon=True)
            self._thread.start()

    def wait(self, seconds: float | None = None) -> None:
        if self._thread is not None:
            self._thread.join(seconds)
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._error is not None:
            error = self._error
            self._error = None
            raise error

    def try_barrier(self, seconds: float) -> bool:
        """Whether all ranks get here in time."""
        self.wait()
        return self._mesh.try_barrier(seconds)


class _Write:
    def __init__(
        self,
        mesh: Mesh,
        store: CheckpointStore,
        step: int,
        snapshot: Snapshot,
        staged: list[StagedChunk],
    ) -> None:
        self._mesh = mesh
        self._store = store
        self._step = step
        self._staged = staged
        self.is_committed = False
        # Only descriptions: the snapshot's tensors move on with the training.
        self._run = snapshot.metadata
        self._trees = snapshot.trees
        self._shared: Forms = {k: (p.local.dtype, p.shape) for k, p in snapshot.shared.items()}
        self._own: Forms = {k: (t.dtype, tuple(t.shape)) for k, t in snapshot.own.items()}

    def run(self, before_commit: Callable[[], None], after_commit: Callable[[], None]) -> None:
        store = self._store
        is_main = self._mesh.is_main
        try:
            self._together(lambda: store.begin(self._step) if is_main else None)
            keys = self._keys_of_own()
            reports = self._mesh.gather_object(self._together(lambda: self._write_file(keys)))
            self._together(lambda: self._commit(reports, before_commit) if is_main else None)
        except OarlockError:
            if is_main:
                with contextlib.suppress(Exception):  # It gives a full disk its space back.
                    store.remove_partial()
            raise
        self.is_committed = True
        self._together(lambda: after_commit() if is_main else None)

    def _together(self, action: Callable[[], Result]) -> Result:
        with self._mesh.sync_errors():
            try:
                return action()
            except Exception as error:
                place = f"rank {self._mesh.rank}: " if self._mesh.size > 1 else ""
                raise OarlockError(f"{place}{error}") from error

    def _keys_of_own(self) -> dict[str, str]:
        """The key under which this rank writes each of its own tensors, if it has to."""
        if self._mesh.size == 1:
            return {key: key for key in self._own}
        hashes = {key: hashlib.sha256(repr(form).encode()) for key, form in self._own.items()}
        for staged in self._staged:
            if staged.is_own:
                hashes[staged.key].update(staged.bytes())
        mine = {key: state.digest() for key, state in hashes.items()}
        earlier = self._mesh.all_gather_object(mine)[: self._mesh.rank]
        keys = {}
        for key, digest in mine.items():
            first = next((theirs[key] for theirs in earlier if key in theirs), None)
            if first != digest:
                keys[key] = key if first is None else own_key(key, self._mesh.rank)
        return keys

    def _write_file(self, own_keys: dict[str, str]) -> tuple[dict[str, StoredTensor], Any, int]:
        forms = self._shared | {stored: self._own[key] for key, stored in own_keys.items()}
        tensors = {key: StoredTensor(*form, []) for key, form in forms.items()}
        blocks = []
        start = 0
        for staged in self._staged:
            if not staged.is_own or staged.key in own_keys:
                block = staged.bytes()
                sizes = tuple(staged.copy.shape)
                place = self._mesh.rank, start, len(block), zlib.crc32(block)
                key = own_keys[staged.key] if staged.is_own else staged.key
                tensors[key].chunks.append(Chunk(staged.offsets, sizes, *place))
                blocks.append(block)
                start += len(block)
        if blocks:
            self._store.write(self._step, data_file(self._mesh.rank), blocks)
        return tensors, self._trees, start

    def _commit(self, reports: list[Any], before_commit: Callable[[], None]) -> None:
        manifest = Manifest(self._run, {}, {}, [size for _, _, size in reports])
        for rank, (tensors, trees, size) in enumerate(reports):
            self._check_arrived(rank, size)
            for key, stored in tensors.items():
                whole = manifest.tensors.setdefault(
                    key, StoredTensor(stored.dtype, stored.shape, [])
                )
                whole.chunks += stored.chunks
            for key, tree in trees.items():
                if manifest.trees.setdefault(key, tree) != tree:
                    manifest.trees[own_key(key, rank)] = tree
        before_commit()
        self._store.commit(self._step, manifest.to_bytes())

    def _check_arrived(self, rank: int, size: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not size or self._store.written_size(self._step, data_file(rank)) == size:
                return
        raise OarlockError(
            f"the file that rank {rank} wrote is not here in full. All hosts must see the same "
            "folder: put --out or checkpoint.path on shared or object storage."
        )
