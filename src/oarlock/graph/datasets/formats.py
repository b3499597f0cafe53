"""Decides the format of a file of edges."""

from pathlib import Path

from oarlock.io.records.formats import Format, format_of, has_known_suffix

_PARQUET_MAGIC = b"PAR1"


def edge_file_format(path: Path) -> Format:
    """Returns the format that a file's suffix names, or else the one that its content shows.

    Spark, Beam and Hadoop write Parquet under names such as `part-00000`.
    """
    if has_known_suffix(path):
        return format_of(path)
    # A text file can start with these letters too, but no line of text has the byte after them.
    with path.open("rb") as file:
        start = file.read(len(_PARQUET_MAGIC) + 1)
    return "parquet" if start == _PARQUET_MAGIC + b"\x15" else "text"
