"""Keeps the facts that the model and the task use, so that a run is usable without its data."""

import json
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oarlock.settings import Settings, to_data
from oarlock.settings.blocks import FACT, registry
from oarlock.system.durable import sync_file, sync_folder
from oarlock.system.notes import read_note
from oarlock.system.places import explained

log = logging.getLogger(__name__)

_INDEX = "facts.json"


def used_facts(settings: Settings, *apart_from: str) -> set[str]:
    return set(FACT.findall(str([v for k, v in to_data(settings).items() if k not in apart_from])))


def _is_plain(fact: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(fact)) == fact)
    except (TypeError, ValueError):
        return False


def keep_facts(folder: Path, settings: Settings, facts: Mapping[str, Any]) -> None:
    """Plain data, and objects that have `save(folder)` and a class method `load(folder)`."""
    with explained(f"Cannot write {folder}"):
        _keep(folder, settings, facts)


def _keep(folder: Path, settings: Settings, facts: Mapping[str, Any]) -> None:
    new, index = folder.with_name(f".{folder.name}.partial"), dict[str, Any]()
    shutil.rmtree(new, ignore_errors=True)
    for name in sorted(used_facts(settings, "data") & facts.keys()):
        fact = facts[name]
        if _is_plain(fact):
            index[name] = {"value": fact}
        elif hasattr(fact, "save") and hasattr(type(fact), "load"):
            (new / name).mkdir(parents=True)
            fact.save(new / name)
            index[name] = {"type": registry.describe(type(fact))}
    shutil.rmtree(folder, ignore_errors=True)
    if index:
        new.mkdir(exist_ok=True)
        (new / _INDEX).write_text(json.dumps(index), "utf-8")
        for file in filter(Path.is_file, new.rglob("*")):
            sync_file(file)
        new.rename(folder)
        sync_folder(folder.parent)


def kept_facts(folder: Path, names: set[str]) -> dict[str, Any] | None:
    """None unless all of them were kept."""
    try:
        index = read_note(folder / _INDEX)
        if not names <= index.keys():
            return None
        return {name: _loaded(index[name], folder / name) for name in names}
    except Exception as error:  # Each `load` has errors of its own.
        log.warning(
            "%s is damaged, so the data is read instead. %s", folder, registry.explain(error)
        )
        return None


def _loaded(entry: Mapping[str, Any], folder: Path) -> Any:
    return registry.find(entry["type"], "facts").load(folder) if "type" in entry else entry["value"]


class NoData:
    """Stands for the training dataset, where only its facts are needed."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self.facts = facts

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> int:
        return 0
