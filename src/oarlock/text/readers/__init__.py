"""Finds users' files, and reads their text or records. Nothing here knows of tokens."""

from oarlock.text.readers.finding import (
    RECORDS,
    File,
    Format,
    files_in,
    find_files,
    format_of,
    split_of,
)
from oarlock.text.readers.reading import read_records
from oarlock.text.readers.records import Record
from oarlock.text.readers.streams import Watcher, read_lines, split_at, text_blocks

__all__ = [
    "RECORDS",
    "File",
    "Format",
    "Record",
    "Watcher",
    "files_in",
    "find_files",
    "format_of",
    "read_lines",
    "read_records",
    "split_at",
    "split_of",
    "text_blocks",
]
