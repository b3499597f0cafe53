"""What the rows of a weight stand for, as a model's `row_ids` method says. Checkpoints keep it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.weights.sources import WeightSource
from oarlock.distributed.shards import local_shard
from oarlock.errors import InputError
from oarlock.extras import import_extra

_PREFIX = "row_ids/"
_FIELDS = ("text", "offsets")


@dataclass(frozen=True, eq=False)
class Ids:
    """The id of each row of a weight.

    A text for each row, laid out as Arrow does, so that the arrays can be mapped from files.
    """

    text: NDArray[np.uint8]
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, names: Iterable[object]) -> "Ids":
        """From a list of names, which become text."""
        encoded = [str(name).encode() for name in names]
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return cls(np.frombuffer(bytearray().join(encoded), np.uint8), offsets)

    def at(self, row: int) -> str:
        """The id of a row."""
        return self.text[self.offsets[row] : self.offsets[row + 1]].tobytes().decode()

    def row_of(self, name: str) -> int | None:
        """The row that has this id, or None."""
        wanted = name.encode(errors="replace")
        rows = np.flatnonzero(np.diff(self.offsets) == len(wanted))
        for place, byte in enumerate(wanted):
            rows = rows[self.text[self.offsets[rows] + place] == byte]
        return int(rows[0]) if len(rows) else None


RowIds = Mapping[str, Ids | None]
"""By the name of a weight. None stands for the rows' own numbers."""


def row_ids_of(model: Any) -> RowIds:
    given = model.row_ids() if callable(getattr(model, "row_ids", None)) else {}
    found = {n: i if i is None or isinstance(i, Ids) else Ids.of(i) for n, i in given.items()}
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    for name, ids in found.items():
        if len(shapes.get(name, ())) != 2:
            raise InputError(f"model: row_ids names '{name}', which is no parameter with rows.")
        if ids is not None and len(ids.offsets) - 1 != shapes[name][0]:
            raise InputError(
                f"model: {name} has {shapes[name][0]:,} rows, "
                f"but row_ids gives {len(ids.offsets) - 1:,} ids."
            )
    return found


def add_to_snapshot(row_ids: RowIds, snapshot: Snapshot) -> None:
    for name, ids in row_ids.items():
        for field in _FIELDS if ids else ():
            array = getattr(ids, field)
            snapshot.shared[f"{_PREFIX}{name}/{field}"] = local_shard(torch.from_numpy(array))


def saved_ids(checkpoint: Checkpoint, name: str) -> Ids | None:
    keys = [f"{_PREFIX}{name}/{field}" for field in _FIELDS]
    if keys[0] not in checkpoint.tensors:
        return None
    return Ids(*(checkpoint.read(key).numpy() for key in keys))


def differences(row_ids: RowIds, checkpoint: Checkpoint) -> list[str]:
    """Rows in another order have the same shape, and nothing else would tell."""
    return [
        f"the rows of {name} stand for other ids"
        for name, ids in row_ids.items()
        if ids and (saved := saved_ids(checkpoint, name))
        if not (np.array_equal(ids.text, saved.text) and np.array_equal(ids.offsets, saved.offsets))
    ]


def write_parquet(
    checkpoint: Checkpoint, weights: WeightSource, folder: Path, dtype: torch.dtype | None
) -> None:
    """A file of `id` and `embedding` for each weight that has ids, a block of rows at a time."""
    for name in checkpoint.metadata["row_ids"]:
        purpose = "An export of rows with their ids, which --plain leaves out,"
        arrow, parquet = (
            import_extra(m, "parquet", purpose) for m in ("pyarrow", "pyarrow.parquet")
        )
        ids = saved_ids(checkpoint, name)
        form = weights.meta_tensors[name]
        # Few readers of Parquet know 16-bit floats.
        kind = torch.promote_types(dtype or form.dtype, torch.float32)
        vector = arrow.list_(
            arrow.float64() if kind.itemsize == 8 else arrow.float32(), form.shape[1]
        )
        schema = arrow.schema(
            {"id": arrow.large_string() if ids else arrow.int64(), "embedding": vector}
        )
        file = folder / f"{name.removesuffix('.weight')}.parquet"
        with parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
            for first, rows in weights.blocks(name):
                keys = np.arange(first, first + len(rows))
                if ids:
                    buffers = map(arrow.py_buffer, (ids.offsets[first:], ids.text))
                    keys = arrow.LargeStringArray.from_buffers(len(rows), *buffers)
                values = arrow.array(rows.to(kind).flatten().numpy())
                vectors = arrow.FixedSizeListArray.from_arrays(values, type=vector)
                writer.write_table(arrow.table([keys, vectors], schema=schema))
