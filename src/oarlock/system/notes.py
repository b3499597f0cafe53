"""Reads small JSON files, which may have been damaged, edited, or written by a later version."""

import json
from pathlib import Path
from typing import Any

from oarlock.errors import InputError

_MOST_BYTES = 64 << 20


def read_note(path: Path) -> dict[str, Any]:
    """Empty if the file is missing, or holds no JSON object."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            return {}
        found = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def refuse_newer(note: dict[str, Any], newest: int, source: object) -> None:
    if isinstance(found := note.get("format"), int) and found > newest:
        raise InputError(
            f"{source} has format {found}, and this version of Oarlock reads up to {newest}. "
            "Upgrade Oarlock."
        )
