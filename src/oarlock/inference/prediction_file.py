"""Writes predictions to a Parquet or JSON Lines file, in a way that survives a killed job.

Until the job ends, the rows for `out.jsonl` are written to a series of small files, called parts,
in the folder `out.jsonl.parts`. That folder also holds the predictions' origin: the weights,
settings and data that they were made from, which a resumed job must have too.

    origin.json        The origin, as a `PredictionOrigin`.
    0-64-5120.part     Rows 0 to 63, in 5120 bytes. A part of another size was truncated.
    64-96-2560.part    Rows 64 to 95.

At the end the parts are joined into `out.jsonl`, and the folder is removed.
"""

import contextlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

import filelock
import numpy as np

from oarlock.data.digest import Fingerprint
from oarlock.errors import InputError, join_names
from oarlock.extras import import_extra
from oarlock.io.atomic import publish, write_atomically
from oarlock.io.files import check_format_version, explain_os_errors, read_json_object
from oarlock.tracking.metrics_file import to_json

Columns = Mapping[str, Any]
"""The predictions for some samples: by name, arrays or lists with a row for each sample."""

_FORMAT_VERSION = 1
_MAX_BUFFER_SECONDS = 5
_MAX_BUFFER_BYTES = 64 << 20
_PART_PATTERN = re.compile(r"(\d+)-(\d+)-(\d+)\.part")
_BOOKKEEPING_FILES = ("origin.json", ".origin.json.partial", ".lock", "new")


class PredictionOrigin(TypedDict):
    """The weights, settings and data that predictions are made from, as stored in `origin.json`.

    Attributes:
        step: The step of the checkpoint.
        weights: A digest of the checkpoint's tensors, and of the companions' weights.
        settings: The settings that affect predictions.
        data: The fingerprint of the dataset.
    """

    step: int
    weights: int
    settings: dict[str, Any]
    data: Fingerprint


class PredictionFile:
    """The output file of `oarlock predict`. Only the first rank has one.

    Call `lock`, then `begin`, then `add` for each micro-batch in order, and then `finish`.

    Args:
        path: The file. Its suffix chooses the format.
        overwrite: Whether to replace an existing file, and to discard the `.part` files of an
            earlier job.

    Attributes:
        row_count: The number of rows so far, including an earlier job's and those still buffered.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.row_count = 0
        self._overwrite = overwrite
        suffix = path.suffix.lower()
        if suffix not in _ENCODERS or os.path.isdir(path):  # noqa: PTH112
            raise InputError(f"--to: {path} should be a file that ends in .parquet or .jsonl.")
        self._encoder = _ENCODERS[suffix]()
        self._folder = path.with_name(f"{path.name}.parts")
        self._origin_file = self._folder / "origin.json"
        self._partial_file = self._folder / "new"
        self._column_names: list[str] | None = None
        self._flushed_row_count = 0
        self._buffer: list[Any] = []  # It holds the encoder's blocks.
        self._buffer_bytes = 0
        self._last_flush_time = time.monotonic()

    def lock(self, cleanup: contextlib.ExitStack) -> None:
        """Creates the `.parts` folder, and keeps other jobs out of it until `cleanup` closes."""
        with self._explain_errors():
            if self.path.exists() and not self._overwrite and not self._origin_file.exists():
                raise InputError(f"{self.path} exists. Choose another --to, or add --overwrite.")
            self._folder.mkdir(parents=True, exist_ok=True)
            # The folder is removed at the end, so it must hold nothing of the user's.
            for path in self._folder.iterdir():
                if path.name not in _BOOKKEEPING_FILES and not _PART_PATTERN.fullmatch(path.name):
                    raise InputError(f"{path} is in the way. Move it, or choose another --to.")
            try:
                lock = filelock.FileLock(self._folder / ".lock").acquire(timeout=0)
            except filelock.Timeout:
                raise InputError(f"Another job is writing {self.path}.") from None
        cleanup.enter_context(lock)
        cleanup.callback(self._remove_folder_without_parts)

    def _remove_folder_without_parts(self) -> None:
        if not any(self._folder.glob("*.part")):
            shutil.rmtree(self._folder, ignore_errors=True)

    def earlier_origin(self) -> PredictionOrigin | None:
        """Returns the weights, settings and data that an interrupted job was predicting from.

        It returns None if there is nothing to resume: no such job has left rows, or `overwrite` is
        set.
        """
        if self._overwrite or not self._origin_file.exists() or not self._usable_parts():
            return None
        with explain_os_errors(f"Cannot read {self._origin_file}"):
            stored = read_json_object(self._origin_file)
        check_format_version(stored, _FORMAT_VERSION, self._origin_file)
        match stored:
            case {"step": int(step), "weights": int(weights), "settings": {}, "data": {"size": _}}:
                return PredictionOrigin(
                    step=step, weights=weights, settings=stored["settings"], data=stored["data"]
                )
        raise InputError(f"{self._origin_file} is damaged. Add --overwrite to start anew.")

    def begin(self, origin: PredictionOrigin) -> None:
        """Continues after the rows that an interrupted job has written, if there are any.

        It keeps that job's `.part` files from row 0 up to the first gap, and deletes the rest. It
        then writes `origin`, this job's weights, settings and data, to `origin.json`. The caller
        must have checked that they match `earlier_origin`.
        """
        with self._explain_errors():
            parts = self._usable_parts() if self.earlier_origin() else {}
            self.row_count = max(parts, default=0)
            self._flushed_row_count = self.row_count
            for unusable in set(self._folder.glob("*.part")) - set(parts.values()):
                unusable.unlink()
            content = json.dumps({"format": _FORMAT_VERSION, **origin})
            write_atomically(self._origin_file, content.encode())

    def add(self, start: int, size: int, columns: Columns) -> None:
        """Adds the rows of `size` samples from position `start`, except those already added."""
        known_rows = self.row_count - start
        if known_rows >= size:
            return
        if not self._column_names:
            self._column_names = list(columns)
        names = self._column_names
        if size == 1:
            # In a batch of one sample, any output of length 1 looks like a per-sample column. So
            # only the columns of the earlier batches are kept.
            columns = {name: column for name, column in columns.items() if name in names}
        if list(columns) != names:
            raise InputError(
                f"task: it predicted {join_names(names)} before, and {join_names(columns)} now."
            )
        indexed = {"index": np.arange(start, start + size), **columns}
        with self._explain_errors():
            new_rows = {name: column[known_rows:] for name, column in indexed.items()}
            block = self._encoder.encode(new_rows)
        self._buffer.append(block)
        self._buffer_bytes += self._encoder.size_of(block)
        self.row_count = start + size
        is_flush_due = time.monotonic() > self._last_flush_time + _MAX_BUFFER_SECONDS
        if self._buffer_bytes > _MAX_BUFFER_BYTES or is_flush_due:
            self.flush()

    def flush(self) -> None:
        """Writes the buffered rows to the disk, as a new `.part` file."""
        blocks = self._buffer
        self._buffer = []
        if blocks:
            with self._explain_errors():
                self._encoder.write_part(blocks, self._partial_file)
                size = self._partial_file.stat().st_size
                name = f"{self._flushed_row_count}-{self.row_count}-{size}.part"
                publish(self._partial_file, self._folder / name, durable=True)
            self._flushed_row_count = self.row_count
        self._buffer_bytes = 0
        self._last_flush_time = time.monotonic()

    def finish(self) -> None:
        """Joins all `.part` files into the output file, and removes their folder."""
        self.flush()
        with self._explain_errors():
            parts = self._usable_parts()
            if self.row_count not in parts:
                raise InputError(f"A part in {self._folder} has gone. The same command resumes.")
            self._encoder.join_parts(list(parts.values()), self._partial_file)
            publish(self._partial_file, self.path, durable=True)
            # `origin.json` is deleted first, so that no job resumes from a half-removed folder.
            self._origin_file.unlink()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _usable_parts(self) -> dict[int, Path]:
        """Returns the `.part` files in order, from row 0 up to the first missing or truncated one.

        Each file's key is the number of rows up to its end, such as 96 for `64-96-2560.part`.
        """
        intact_by_start = {}
        for path in self._folder.iterdir():
            if match := _PART_PATTERN.fullmatch(path.name):
                start, stop, size = map(int, match.groups())
                if size == path.stat().st_size:
                    intact_by_start[start] = (stop, path)
        parts = {}
        row_count = 0
        while row_count in intact_by_start:
            row_count, path = intact_by_start.pop(row_count)
            parts[row_count] = path
        return parts

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """Turns errors of the disk and of encoding into messages for the user."""
        try:
            with explain_os_errors(f"Cannot write {self.path}"):
                yield
        except (TypeError, ValueError) as error:  # Arrow's errors are subclasses of these too.
            raise InputError(f"task: its predictions cannot be written: {error}") from None


class _JsonLinesEncoder:
    """Writes JSON Lines. A block of rows is their encoded text."""

    def encode(self, columns: Columns) -> bytes:
        """Returns one line for each row."""
        lists = [
            column.tolist() if isinstance(column, np.ndarray) else column
            for column in columns.values()
        ]
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True))
        return "".join(to_json(row) + "\n" for row in rows).encode()

    def size_of(self, block: bytes) -> int:
        """Returns the bytes of memory that a block takes."""
        return len(block)

    def write_part(self, blocks: list[bytes], path: Path) -> None:
        """Writes the blocks as one file."""
        path.write_bytes(b"".join(blocks))

    def join_parts(self, parts: list[Path], path: Path) -> None:
        """Concatenates the parts into one file."""
        with path.open("wb") as file:
            file.writelines(part.read_bytes() for part in parts)


class _ParquetEncoder:
    """Writes Parquet. A block of rows is an Arrow table.

    A column's inferred type may differ between blocks, as when one holds only None. So blocks and
    parts are promoted to common types when they are joined.
    """

    def __init__(self) -> None:
        self._arrow = import_extra("pyarrow", "parquet", "Writing Parquet")
        self._parquet = import_extra("pyarrow.parquet", "parquet", "Writing Parquet")

    def encode(self, columns: Columns) -> Any:
        """Returns the columns as a table."""
        return self._arrow.table({name: self._to_arrow(column) for name, column in columns.items()})

    def _to_arrow(self, column: Any) -> Any:
        """Returns a column as an Arrow array, with a level of lists for each further dimension."""
        if not isinstance(column, np.ndarray) or column.ndim == 1:
            return self._arrow.array(column)
        # These are not lists of a fixed size, because padding may differ from batch to batch.
        row_count, row_length, *inner_shape = column.shape
        items = self._to_arrow(column.reshape(row_count * row_length, *inner_shape))
        offsets = np.arange(row_count + 1) * row_length
        return self._arrow.ListArray.from_arrays(offsets, items)

    def size_of(self, block: Any) -> int:
        """Returns the bytes of memory that a block takes."""
        return block.nbytes

    def write_part(self, blocks: list[Any], path: Path) -> None:
        """Writes the blocks as one file."""
        table = self._arrow.concat_tables(blocks, promote_options="permissive")
        self._parquet.write_table(table, path)

    def join_parts(self, parts: list[Path], path: Path) -> None:
        """Copies the parts into one file, with one of them in memory at a time."""
        schemas = [self._parquet.read_schema(part) for part in parts]
        schema = self._arrow.unify_schemas(schemas, promote_options="permissive")
        with self._parquet.ParquetWriter(path, schema) as writer:
            for part in parts:
                writer.write_table(self._parquet.ParquetFile(part).read().cast(schema))


_ENCODERS: dict[str, type[_JsonLinesEncoder | _ParquetEncoder]] = {
    ".jsonl": _JsonLinesEncoder,
    ".ndjson": _JsonLinesEncoder,
    ".parquet": _ParquetEncoder,
}
