"""Sends a dataset's facts to a process that has not opened the dataset.

Facts are values that the training dataset publishes in its `facts` attribute, such as the size of
its vocabulary or its tokenizer, and that settings use as `${facts.NAME}`. A reader sends them to
the trainers, and the first rank sends them to the ranks that load no data.

A fact is either a value that `oarlock.wire` can send, or a `SavableFact`. The run folder keeps
facts too, in a format of its own that is limited to JSON values and savable objects.
"""

import hashlib
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, Self, TypeGuard

from oarlock import wire
from oarlock.errors import InputError, OarlockError
from oarlock.io.cache import cached
from oarlock.io.progress import ProgressCallback
from oarlock.wire import classes


class SavableFact(Protocol):
    """A fact that travels, and is stored, as a folder of files. A tokenizer is an example."""

    def save(self, folder: Path) -> None:
        """Writes the object's files into an empty folder."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Returns the object that `save` wrote into the folder."""


def is_savable(kind: type) -> TypeGuard[type[SavableFact]]:
    """Returns whether a class has the methods of a `SavableFact`."""
    return hasattr(kind, "save") and hasattr(kind, "load")


def pack_facts(facts: Mapping[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    """Returns the facts in a form that `oarlock.wire` can send, for `unpack_facts`.

    A fact that is not `wanted` is sent with the value None, so that the error for a misspelt
    `${facts.NAME}` can still suggest its name. A wanted fact that cannot be sent raises an
    `InputError`.
    """
    entries: dict[str, Any] = {name: {"value": None} for name in facts}
    for name in facts.keys() & wanted:
        fact = facts[name]
        class_name = classes.class_name(type(fact)) if is_savable(type(fact)) else None
        if class_name:
            entries[name] = {"type": class_name, "files": _save_to_bytes(fact)}
            continue
        try:
            wire.encode(fact, f"facts.{name}")
        except InputError as error:
            hint = "Or give it save(folder), and a class method load(folder)."
            raise InputError(f"{error} {hint}") from None
        entries[name] = {"value": fact}
    return entries


def unpack_facts(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the facts that `pack_facts` has packed in another process."""
    facts = {}
    for name, entry in entries.items():
        if "type" in entry:
            facts[name] = _load_from_bytes(name, classes.find_class(entry["type"]), entry["files"])
        else:
            facts[name] = entry["value"]
    return facts


def _save_to_bytes(fact: SavableFact) -> dict[str, bytes]:
    """Returns the content of each file that a fact saves, by its relative path."""
    with tempfile.TemporaryDirectory(prefix="oarlock-") as folder:
        fact.save(Path(folder))
        files = filter(Path.is_file, sorted(Path(folder).rglob("*")))
        return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def _load_from_bytes(name: str, kind: type, files: Mapping[str, bytes]) -> SavableFact:
    """Writes a fact's files into Oarlock's cache, and loads the fact from there.

    A temporary folder would not do, because the loaded object may go on reading its files.
    """
    escapes_folder = any(file.startswith("/") or ".." in Path(file).parts for file in files)
    if not is_savable(kind) or escapes_folder:
        raise OarlockError(f"A reader sent a fact '{name}' that no reader would.")

    def write_files(folder: Path, progress: ProgressCallback) -> None:
        (folder / "fact").mkdir()
        for file, content in files.items():
            path = folder / "fact" / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    key = ["fact", {file: hashlib.sha256(content).hexdigest() for file, content in files.items()}]
    return kind.load(cached(f"Keeping the readers' {name}", key, [], write_files) / "fact")
