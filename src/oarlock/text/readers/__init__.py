"""Finds users' files, and reads their text or records. Nothing here knows of tokens."""

from oarlock.text.readers.finding import (
    RECORDS,
    File,
    Format,
    Splits,
    files_in,
    find_files,
    format_of,
    split_of,
)
from oarlock.text.readers.reading import read_records
from oarlock.text.readers.records import Record
from oarlock.text.readers.streams import MOST_CHARACTERS, Watcher, text_blocks

__all__ = [
    "MOST_CHARACTERS",
    "RECORDS",
    "File",
    "Format",
    "Record",
    "Splits",
    "Watcher",
    "files_in",
    "find_files",
    "format_of",
    "read_records",
    "split_of",
    "text_blocks",
]
