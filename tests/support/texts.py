"""Users' data files, in each format and as each kind of program saves them."""

import csv
import gzip
import io
import json
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".zst": zstandard.compress}


def json_lines(records, ensure_ascii=False):
    return "".join(json.dumps(record, ensure_ascii=ensure_ascii) + "\n" for record in records)


def table(records, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def save(path, content, encoding="utf-8", newline="\n"):
    """Compressed as its name says."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.replace("\n", newline).encode(encoding) if type(content) is str else content
    path.write_bytes(COMPRESSORS.get(path.suffix, bytes)(content))
    return path


def save_records(path, records):
    path = Path(path)
    if ".parquet" in path.suffixes:
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=3)
        return path
    writers = {".jsonl": json_lines, ".json": lambda r: json.dumps(r, indent=1), ".csv": table}
    return save(path, writers[path.suffixes[0]](records))


def save_documents(path, texts):
    return save_records(path, [{"text": text} for text in texts])


def save_tokens(layout, documents, dtype, stem="tokens"):
    """Written from each project's own description of its files."""
    ids = np.concatenate(documents).astype(np.dtype(dtype).newbyteorder("<"))
    if layout == "numpy":
        np.save(f"{stem}.npy", ids)
        return Path(f"{stem}.npy")
    header = np.zeros(256 if layout == "llm.c" else 0, "<i4")
    if layout == "llm.c":
        header[:3] = *{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(ids)
    if layout == "megatron":
        lengths = np.array([len(d) for d in documents], "<i4")
        code = {"uint16": 8, "int32": 4}
        head = struct.pack("<QBQQ", 1, code[dtype], len(lengths), len(lengths) + 1)
        offsets = (lengths.cumsum(dtype="<i8") - lengths) * ids.itemsize
        arrays = lengths, offsets, np.arange(len(lengths) + 1, dtype="<i8")
        save(f"{stem}.idx", b"".join([b"MMIDIDX\0\0", head, *(a.tobytes() for a in arrays)]))
    return save(
        f"{stem}.npy" if layout == "olmo" else f"{stem}.bin", header.tobytes() + ids.tobytes()
    )


def ids_of(corpus):
    """What its windows score, behind the first token."""
    batch = corpus.__getitems__(list(range(len(corpus))))
    return [int(batch["tokens"][0, 0]), *batch["labels"][batch["labels"] != -100].tolist()]
