"""Takes the dataset's facts from a reader to a trainer."""

import hashlib
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from oarlock import wire
from oarlock.errors import InputError, OarlockError
from oarlock.io.cache import cached
from oarlock.io.progress import ProgressCallback
from oarlock.wire import classes


def is_savable(kind: type) -> bool:
    return hasattr(kind, "save") and hasattr(kind, "load")


def pack_facts(facts: Mapping[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    """Those that are not wanted go as None, so that a misspelt name gets its hint."""
    entries: dict[str, Any] = {name: {"value": None} for name in facts}
    for name in facts.keys() & wanted:
        fact = facts[name]
        if is_savable(type(fact)) and (kind := classes.class_name(type(fact))):
            with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
                fact.save(Path(folder))
                files = filter(Path.is_file, sorted(Path(folder).rglob("*")))
                saved = {str(file.relative_to(folder)): file.read_bytes() for file in files}
            entries[name] = {"type": kind, "files": saved}
            continue
        try:
            wire.encode(fact, f"facts.{name}")
        except InputError as error:
            hint = "Or give it save(folder), and a class method load(folder)."
            raise InputError(f"{error} {hint}") from None
        entries[name] = {"value": fact}
    return entries


def unpack_facts(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _loaded(name, classes.find_class(entry["type"]), entry["files"])
        if "type" in entry
        else entry["value"]
        for name, entry in entries.items()
    }


def _loaded(name: str, kind: Any, files: Mapping[str, bytes]) -> Any:
    """From the cache, because it may go on using its folder."""
    if not is_savable(kind) or any(f.startswith("/") or ".." in Path(f).parts for f in files):
        raise OarlockError(f"A reader sent a fact '{name}' that no reader would.")

    def write(folder: Path, advance: ProgressCallback) -> None:
        (folder / "fact").mkdir()
        for file, content in files.items():
            (folder / "fact" / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / "fact" / file).write_bytes(content)

    key = ["fact", {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}]
    return kind.load(cached(f"Keeping the readers' {name}", key, [], write) / "fact")
