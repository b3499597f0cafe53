"""Keeps the facts that the model and the task use, so that a run is usable without its data."""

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
"""The folder with the tokenizer of a library's model whose task exports none."""


def used_facts(settings: Settings, *apart_from: str) -> set[str]:
    return set(
        FACT_PATTERN.findall(str([v for k, v in to_data(settings).items() if k not in apart_from]))
    )


def _is_plain(fact: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(fact)) == fact)
    except (TypeError, ValueError):
        return False


def save_facts(
    folder: RunFolder, settings: Settings, facts: Mapping[str, Any], tokenizer: Any
) -> None:
    """Plain data, and objects that have `save(folder)` and a class method `load(folder)`."""
    with (
        explain_os_errors(f"Cannot write {folder.facts}"),
        tempfile.TemporaryDirectory(prefix=".facts-", dir=folder.path) as new,
    ):
        _write(Path(new), {n: facts[n] for n in used_facts(settings, "data") & facts.keys()})
        if tokenizer is not None:
            tokenizer.save_pretrained(Path(new, TOKENIZER_FOLDER))
        # The index goes first and comes last, so that it never names what is not whole.
        folder.written_files.remove(folder.facts / _INDEX)
        folder.written_files.remove(folder.facts)
        for file in sorted(walk_paths(Path(new)), key=lambda file: file.name == _INDEX):
            _move(file, folder.facts / file.relative_to(new), folder)


def _write(folder: Path, facts: Mapping[str, Any]) -> None:
    index: dict[str, Any] = {}
    for name, fact in sorted(facts.items()):
        if _is_plain(fact):
            # One that holds a secret is left to the dataset.
            if redact(fact, placeholders(DISTINCT_LENGTH)) == fact:
                index[name] = {"value": fact}
        elif hasattr(fact, "save") and hasattr(type(fact), "load"):
            (folder / name).mkdir()
            fact.save(folder / name)
            index[name] = {"type": registry.qualified_name(type(fact))}
    if index:
        (folder / _INDEX).write_text(json.dumps(index), "utf-8")


def _move(file: Path, to: Path, folder: RunFolder) -> None:
    if to.exists() and not to.is_dir():
        raise InputError(f"{to} is not the run's, and the run would write over it. Move it away.")
    folder.written_files.add(to)
    if file.is_dir():
        to.mkdir(parents=True, exist_ok=True)
    else:
        to.parent.mkdir(exist_ok=True)
        sync_file(file)
        shutil.move(file, to)
        sync_folder(to.parent)


def load_facts(folder: Path, names: set[str]) -> dict[str, Any] | None:
    """None unless all of them were kept."""
    try:
        index = read_json_object(folder / _INDEX)
        if not names <= index.keys():
            return None
        return {name: _loaded(index[name], folder / name) for name in names}
    except Exception as error:  # Each `load` has errors of its own.
        log.warning(
            "%s is damaged, so the data is read instead. %s", folder, registry.format_error(error)
        )
        return None


def _loaded(entry: Mapping[str, Any], folder: Path) -> Any:
    return (
        registry.resolve_type(entry["type"], "facts").load(folder)
        if "type" in entry
        else entry["value"]
    )


class FactsOnlyDataset:
    """Stands for the training dataset, where only its facts are needed."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self.facts = facts

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> int:
        return 0
