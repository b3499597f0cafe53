"""Keeps track of what each row of an embedding table stands for, such as a user or an item.

A model declares the ids in a `row_ids` method, and checkpoints store them. That lets a resume
notice a table whose rows have been reordered, lets `init_from` match the rows (see `row_matching`),
and lets an export write each row beside its id.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.weights.sources import WeightSource
from oarlock.distributed.shards import local_shard
from oarlock.errors import InputError
from oarlock.extras import import_extra


@dataclass(frozen=True, eq=False)
class Ids:
    """The id of each row of a weight, as text.

    `text` holds all ids in UTF-8, one after the other, and the id of row `n` lies between
    `offsets[n]` and `offsets[n + 1]`. That is Arrow's layout, and both arrays can be memory-mapped.
    """

    text: NDArray[np.uint8]
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, names: Iterable[object]) -> "Ids":
        """Makes the ids from one name for each row. Each name is converted with `str`."""
        encoded = [str(name).encode() for name in names]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return cls(np.frombuffer(bytearray().join(encoded), np.uint8), offsets)

    def at(self, row: int) -> str:
        """Returns the id of a row."""
        return self.text[self.offsets[row] : self.offsets[row + 1]].tobytes().decode()

    def row_of(self, name: str) -> int | None:
        """Returns the first row that has this id, or None."""
        wanted = name.encode(errors="replace")
        # This starts from the ids of the right length, and narrows them down a byte at a time.
        rows = np.flatnonzero(np.diff(self.offsets) == len(wanted))
        for position, byte in enumerate(wanted):
            rows = rows[self.text[self.offsets[rows] + position] == byte]
        return int(rows[0]) if len(rows) else None

    def rows_of(self, names: "Ids") -> NDArray[np.int64]:
        """Returns, for each of the `names`, the first row that has this id, or -1."""
        own_lengths = np.diff(self.offsets)
        lengths = np.diff(names.offsets)
        found = np.full(len(lengths), -1, np.int64)
        # Ids of one length form an array of byte strings, which NumPy can sort and search.
        for length in np.intersect1d(own_lengths, lengths).tolist():
            rows = np.flatnonzero(own_lengths == length)
            asked = np.flatnonzero(lengths == length)
            known, firsts = np.unique(self._as_strings(rows, length), return_index=True)
            wanted = names._as_strings(asked, length)
            places = known.searchsorted(wanted).clip(max=len(known) - 1)
            found[asked] = np.where(known[places] == wanted, rows[firsts[places]], -1)
        return found

    def _as_strings(self, rows: NDArray[np.intp], length: int) -> NDArray[np.bytes_]:
        """Returns the ids of these rows, all of which have `length` bytes."""
        if not length:
            return np.zeros(len(rows), "S1")
        windows = np.lib.stride_tricks.sliding_window_view(self.text, length)
        return windows[self.offsets[rows]].view(f"S{length}")[:, 0]


def are_same_ids(first: Ids, second: Ids) -> bool:
    """Returns whether both have the same ids in the same order."""
    return np.array_equal(first.text, second.text) and np.array_equal(first.offsets, second.offsets)


RowIds = Mapping[str, Ids | None]
"""The ids of each table, by its parameter's name. None means that a row's id is its number."""


def row_ids_of(model: nn.Module) -> RowIds:
    """Returns the ids that the model's `row_ids` method declares, after checking that they fit."""
    method = getattr(model, "row_ids", None)
    declared = method() if callable(method) else {}
    row_ids = {
        name: ids if ids is None or isinstance(ids, Ids) else Ids.of(ids)
        for name, ids in declared.items()
    }
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    for name, ids in row_ids.items():
        if len(shapes.get(name, ())) != 2:
            raise InputError(f"model: row_ids names '{name}', which is no parameter with rows.")
        if ids is not None and len(ids.offsets) - 1 != shapes[name][0]:
            raise InputError(
                f"model: {name} has {shapes[name][0]:,} rows, "
                f"but row_ids gives {len(ids.offsets) - 1:,} ids."
            )
    return row_ids


def add_to_snapshot(row_ids: RowIds, snapshot: Snapshot) -> None:
    """Adds the two arrays of each table's ids to a snapshot."""
    for name, ids in row_ids.items():
        if ids is not None:
            text_key, offsets_key = _checkpoint_keys(name)
            snapshot.shared[text_key] = local_shard(torch.from_numpy(ids.text))
            snapshot.shared[offsets_key] = local_shard(torch.from_numpy(ids.offsets))


def read_saved_ids(checkpoint: Checkpoint, name: str) -> Ids | None:
    """Reads a table's ids from a checkpoint, or returns None if it has none there."""
    text_key, offsets_key = _checkpoint_keys(name)
    if text_key not in checkpoint.tensors:
        return None
    return Ids(checkpoint.read(text_key).numpy(), checkpoint.read(offsets_key).numpy())


def _checkpoint_keys(name: str) -> tuple[str, str]:
    return f"row_ids/{name}/text", f"row_ids/{name}/offsets"


def find_mismatches(row_ids: RowIds, checkpoint: Checkpoint) -> list[str]:
    """Returns a phrase for each table whose ids are not those in the checkpoint.

    A table with its rows in another order has the same shape, so no other check would notice it.
    """
    phrases = []
    for name, ids in row_ids.items():
        if ids is None:
            continue
        saved = read_saved_ids(checkpoint, name)
        if saved is None:
            continue
        if not are_same_ids(ids, saved):
            phrases.append(f"the rows of {name} stand for other ids")
    return phrases


def parquet_file(folder: Path, name: str) -> Path:
    """Returns the file in which an export has the rows of the weight `name` with their ids."""
    return folder / f"{name.removesuffix('.weight')}.parquet"


def read_exported_ids(file: Path, rows: int) -> Ids | None:
    """Reads the ids of a weight of `rows` rows from an export. None stands for the row numbers."""
    purpose = f"Reading the ids in {file}"
    arrow = import_extra("pyarrow", "parquet", purpose)
    parquet = import_extra("pyarrow.parquet", "parquet", purpose)
    try:
        column = parquet.read_table(file, columns=["id"])["id"].combine_chunks()
        if len(column) != rows:
            raise InputError(f"{file} has {len(column):,} ids for a weight of {rows:,} rows.")
        if arrow.types.is_integer(column.type) and np.array_equal(column, np.arange(rows)):
            return None
        _, offsets, text = column.cast(arrow.large_string()).buffers()
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read the ids in {file}: {error}") from None
    bounds = np.frombuffer(offsets, np.int64, rows + 1)
    return Ids(np.frombuffer(text, np.uint8, bounds[-1]), bounds)


def write_parquet_tables(
    checkpoint: Checkpoint, weights: WeightSource, folder: Path, dtype: torch.dtype | None
) -> None:
    """Writes a Parquet file of `id` and `embedding` for each table that `row_ids` named.

    Only one block of rows is in memory at a time.
    """
    for name in checkpoint.metadata["row_ids"]:
        purpose = "An export of rows with their ids, which --plain leaves out,"
        arrow = import_extra("pyarrow", "parquet", purpose)
        parquet = import_extra("pyarrow.parquet", "parquet", purpose)
        ids = read_saved_ids(checkpoint, name)
        meta = weights.meta_tensors[name]
        # Few readers of Parquet know 16-bit floats.
        stored_dtype = torch.promote_types(dtype or meta.dtype, torch.float32)
        element_type = arrow.float64() if stored_dtype.itemsize == 8 else arrow.float32()
        vector_type = arrow.list_(element_type, meta.shape[1])
        id_type = arrow.large_string() if ids else arrow.int64()
        schema = arrow.schema({"id": id_type, "embedding": vector_type})
        file = parquet_file(folder, name)
        with parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
            for start, rows in weights.blocks(name):
                if ids:
                    offsets = arrow.py_buffer(ids.offsets[start:])
                    text = arrow.py_buffer(ids.text)
                    id_column = arrow.LargeStringArray.from_buffers(len(rows), offsets, text)
                else:
                    id_column = np.arange(start, start + len(rows))
                values = arrow.array(rows.to(stored_dtype).flatten().numpy())
                vectors = arrow.FixedSizeListArray.from_arrays(values, type=vector_type)
                writer.write_table(arrow.table([id_column, vectors], schema=schema))
