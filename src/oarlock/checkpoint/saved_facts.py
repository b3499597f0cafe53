"""Keeps the dataset's facts in the run folder, so that a run can be used without its data.

Facts are values that the training dataset publishes, such as its tokenizer, and that settings use
as `${facts.NAME}`. Building the model for an export needs them, but the dataset may not be
available then.

The folder `facts/` has an index, `facts.json`. That holds the value of each fact that is plain
JSON, and names the class of each `SavableFact`, whose files are in a folder beside the index. A
fact of any other kind, or a fact that contains a secret, is not saved. Whatever uses such a fact
has to open the dataset again.
"""

import json
import logging
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.errors import InputError
from oarlock.io.atomic import sync_file, sync_folder
from oarlock.io.files import explain_os_errors, read_json_object
from oarlock.secrets import DISTINCT_LENGTH, placeholders, redact
from oarlock.settings import Settings, registry, to_data
from oarlock.settings.blocks import FACT_PATTERN
from oarlock.tracking.run_folder import RunFolder
from oarlock.tracking.written_files import walk_paths

log = logging.getLogger(__name__)

_INDEX = "facts.json"
TOKENIZER_FOLDER = "transformers-tokenizer"
"""The folder in `facts/` for a `transformers` tokenizer. An export copies it if it has no other."""


def used_facts(settings: Settings, *apart_from: str) -> set[str]:
    """Returns the names of the facts that the settings use, outside the sections `apart_from`."""
    sections = [value for key, value in to_data(settings).items() if key not in apart_from]
    return set(FACT_PATTERN.findall(str(sections)))


def save_facts(
    folder: RunFolder, settings: Settings, facts: Mapping[str, Any], tokenizer: Any
) -> None:
    """Rewrites the run's `facts/` with the facts that the settings use outside of `data`.

    If `tokenizer`, which is one of `transformers`, is not None, it is saved in `TOKENIZER_FOLDER`.
    """
    with (
        explain_os_errors(f"Cannot write {folder.facts}"),
        tempfile.TemporaryDirectory(prefix=".facts-", dir=folder.path) as temporary_name,
    ):
        temporary = Path(temporary_name)
        names = used_facts(settings, "data") & facts.keys()
        _write_facts(temporary, {name: facts[name] for name in names})
        if tokenizer is not None:
            tokenizer.save_pretrained(temporary / TOKENIZER_FOLDER)
        # The index is removed first and put back last, so that it never names an incomplete fact.
        folder.written_files.remove(folder.facts / _INDEX)
        folder.written_files.remove(folder.facts)
        for path in sorted(walk_paths(temporary), key=lambda path: path.name == _INDEX):
            _move_into_run_folder(path, folder.facts / path.relative_to(temporary), folder)


def _write_facts(folder: Path, facts: Mapping[str, Any]) -> None:
    """Writes the facts that can be saved, and their index, into an empty folder."""
    index: dict[str, dict[str, object]] = {}
    for name, fact in sorted(facts.items()):
        if _survives_json(fact):
            has_secret = redact(fact, placeholders(DISTINCT_LENGTH)) != fact
            if not has_secret:
                index[name] = {"value": fact}
        elif hasattr(fact, "save") and hasattr(type(fact), "load"):
            # `save` is looked up on the object, because a wrapper may get it from `__getattr__`.
            (folder / name).mkdir()
            fact.save(folder / name)
            index[name] = {"type": registry.qualified_name(type(fact))}
    if index:
        (folder / _INDEX).write_text(json.dumps(index), "utf-8")


def _survives_json(fact: object) -> bool:
    """Returns whether a value comes back from JSON unchanged. A tuple, for one, does not."""
    try:
        return bool(json.loads(json.dumps(fact)) == fact)
    except (TypeError, ValueError):
        return False


def _move_into_run_folder(source: Path, target: Path, folder: RunFolder) -> None:
    """Moves a file durably, or creates a folder, and records that the run has written it."""
    if target.exists() and not target.is_dir():
        raise InputError(
            f"{target} is not the run's, and the run would write over it. Move it away."
        )
    folder.written_files.add(target)
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
    else:
        target.parent.mkdir(exist_ok=True)
        sync_file(source)
        shutil.move(source, target)  # Unlike a rename, this works if `facts/` is on another disk.
        sync_folder(target.parent)


def load_facts(folder: Path, names: set[str]) -> dict[str, Any] | None:
    """Returns the named facts from a run's `facts/`, or None if any is missing or damaged."""
    try:
        index = read_json_object(folder / _INDEX)
        if not names <= index.keys():
            return None
        return {name: _load_fact(index[name], folder / name) for name in names}
    except Exception as error:  # Each fact's `load` has errors of its own.
        log.warning(
            "%s is damaged, so the data is read instead. %s", folder, registry.format_error(error)
        )
        return None


def _load_fact(entry: Mapping[str, Any], folder: Path) -> object:
    if "type" in entry:
        return registry.resolve_type(entry["type"], "facts").load(folder)
    return entry["value"]


class FactsOnlyDataset:
    """Stands in for the training dataset where only its facts are needed. Its one sample is 0."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self.facts = facts

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> int:
        return 0
