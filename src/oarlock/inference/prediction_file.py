"""Writes predictions in order, as parts that survive a kill and in the end become one file."""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from oarlock.errors import InputError, join_names
from oarlock.extras import import_extra
from oarlock.io.atomic import sync_file, sync_folder, write_atomically
from oarlock.io.files import check_format_version, explain_os_errors, read_json_object
from oarlock.tracking.metrics_file import to_json

# For each name, an array or a list with a row for each sample.
Columns = Mapping[str, Any]

_FORMAT = 1
_MOST_SECONDS = 5
_MOST_BYTES = 64 << 20
_PART = re.compile(r"(\d+)-(\d+)-(\d+)\.part")
_OTHER_FILES = ("origin.json", ".origin.json.partial", ".lock", "new")


class _JsonLines:
    def encoded(self, columns: Columns) -> bytes:
        lists = [c.tolist() if isinstance(c, np.ndarray) else c for c in columns.values()]
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True))
        return "".join(to_json(row) + "\n" for row in rows).encode()

    def size_of(self, block: bytes) -> int:
        return len(block)

    def write(self, blocks: list[bytes], path: Path) -> None:
        path.write_bytes(b"".join(blocks))

    def join(self, parts: list[Path], path: Path) -> None:
        with path.open("wb") as whole:
            whole.writelines(part.read_bytes() for part in parts)


class _Parquet:
    def __init__(self) -> None:
        self._arrow = import_extra("pyarrow", "parquet", "Writing Parquet")
        self._parquet = import_extra("pyarrow.parquet", "parquet", "Writing Parquet")

    def _array(self, column: Any) -> Any:
        if not isinstance(column, np.ndarray) or column.ndim == 1:
            return self._arrow.array(column)
        # Not lists of a fixed size, because padding may differ from batch to batch.
        rows, length, *rest = column.shape
        inner = self._array(column.reshape(rows * length, *rest))
        return self._arrow.ListArray.from_arrays(np.arange(rows + 1) * length, inner)

    def encoded(self, columns: Columns) -> Any:
        return self._arrow.table({name: self._array(column) for name, column in columns.items()})

    def size_of(self, block: Any) -> int:
        return block.nbytes

    def write(self, blocks: list[Any], path: Path) -> None:
        table = self._arrow.concat_tables(blocks, promote_options="permissive")
        self._parquet.write_table(table, path)

    def join(self, parts: list[Path], path: Path) -> None:
        schemas = [self._parquet.read_schema(part) for part in parts]
        schema = self._arrow.unify_schemas(schemas, promote_options="permissive")
        with self._parquet.ParquetWriter(path, schema) as writer:
            for part in parts:
                writer.write_table(self._parquet.ParquetFile(part).read().cast(schema))


_KINDS: dict[str, Any] = {".jsonl": _JsonLines, ".ndjson": _JsonLines, ".parquet": _Parquet}


class PredictionFile:
    """A part is named for its first sample, the one after its last, and its bytes."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self._overwrite = overwrite
        if path.suffix.lower() not in _KINDS or os.path.isdir(path):  # noqa: PTH112
            raise InputError(f"--to: {path} should be a file that ends in .parquet or .jsonl.")
        self._kind = _KINDS[path.suffix.lower()]()
        self._folder = path.with_name(f"{path.name}.parts")
        self._origin = self._folder / "origin.json"
        self.count = self._written = self._held_bytes = 0
        self._held: list[Any] = []
        self._names: list[str] | None = None
        self._flushed = time.monotonic()

    def _parts(self) -> dict[int, Path]:
        """By the number of samples up to the end of each. They stop at one that is lost or cut."""
        found = [(m, path) for path in self._folder.iterdir() if (m := _PART.fullmatch(path.name))]
        whole = {int(m[1]): (int(m[2]), p) for m, p in found if int(m[3]) == p.stat().st_size}
        parts = {}
        count = 0
        while count in whole:
            count, path = whole.pop(count)
            parts[count] = path
        return parts

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with explain_os_errors(f"Cannot write {self.path}"):
                yield
        except (TypeError, ValueError) as error:  # Arrow's errors are of these kinds too.
            raise InputError(f"task: its predictions cannot be written: {error}") from None

    def claim(self, cleanup: contextlib.ExitStack) -> None:
        with self._explained():
            if self.path.exists() and not self._overwrite and not self._origin.exists():
                raise InputError(f"{self.path} exists. Choose another --to, or add --overwrite.")
            self._folder.mkdir(parents=True, exist_ok=True)
            for path in self._folder.iterdir():
                if path.name not in _OTHER_FILES and not _PART.fullmatch(path.name):
                    raise InputError(f"{path} is in the way. Move it, or choose another --to.")
            try:
                lock = filelock.FileLock(self._folder / ".lock").acquire(timeout=0)
            except filelock.Timeout:
                raise InputError(f"Another job is writing {self.path}.") from None
        cleanup.enter_context(lock)
        cleanup.callback(self._leave)

    def _leave(self) -> None:
        if not any(self._folder.glob("*.part")):
            shutil.rmtree(self._folder, ignore_errors=True)

    def earlier_origin(self) -> dict[str, Any] | None:
        """What the parts that are there were made from."""
        if self._overwrite or not self._origin.exists() or not self._parts():
            return None
        with explain_os_errors(f"Cannot read {self._origin}"):
            origin = read_json_object(self._origin)
        check_format_version(origin, _FORMAT, self._origin)
        match origin:
            case {"step": int(), "weights": int(), "settings": {}, "data": {"size": _}}:
                return origin
        raise InputError(f"{self._origin} is damaged. Add --overwrite to start anew.")

    def begin(self, origin: Mapping[str, Any]) -> None:
        with self._explained():
            kept = self._parts() if self.earlier_origin() else {}
            self.count = self._written = max(kept, default=0)
            for part in set(self._folder.glob("*.part")) - set(kept.values()):
                part.unlink()
            write_atomically(self._origin, json.dumps({"format": _FORMAT, **origin}).encode())

    def add(self, start: int, size: int, columns: Columns) -> None:
        """Rows that are written already are passed over."""
        if (known := self.count - start) >= size:
            return
        self._names = self._names or list(columns)
        if size == 1:  # In a pass of one sample, a lone value looks like a row.
            columns = {name: column for name, column in columns.items() if name in self._names}
        if list(columns) != self._names:
            raise InputError(
                f"task: it predicted {join_names(self._names)} before, and {join_names(columns)} now."
            )
        rows = {"index": np.arange(start, start + size), **columns}
        with self._explained():
            self._held.append(self._kind.encoded({n: c[known:] for n, c in rows.items()}))
        self._held_bytes += self._kind.size_of(self._held[-1])
        self.count = start + size
        if self._held_bytes > _MOST_BYTES or time.monotonic() > self._flushed + _MOST_SECONDS:
            self.flush()

    def _publish(self, written: Path, to: Path) -> None:
        sync_file(written)
        written.replace(to)
        sync_folder(to.parent)

    def flush(self) -> None:
        held = self._held
        self._held = []
        if held:
            with self._explained():
                self._kind.write(held, new := self._folder / "new")
                name = f"{self._written}-{self.count}-{new.stat().st_size}.part"
                self._publish(new, self._folder / name)
            self._written = self.count
        self._held_bytes = 0
        self._flushed = time.monotonic()

    def finish(self) -> None:
        self.flush()
        with self._explained():
            if self.count not in (parts := self._parts()):
                raise InputError(f"A part in {self._folder} has gone. The same command resumes.")
            self._kind.join(list(parts.values()), self._folder / "new")
            self._publish(self._folder / "new", self.path)
            self._origin.unlink()  # First, so that a folder that is half removed resumes nothing.
            shutil.rmtree(self._folder, ignore_errors=True)
