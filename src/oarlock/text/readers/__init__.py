"""Finds users' files, and reads their text or records. Nothing here knows of tokens."""

from oarlock.text.readers.finding import RECORDS, File, Format, Splits, find_files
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
    "find_files",
    "read_records",
    "text_blocks",
]
