"""A graph's entity types and relations, and the ids that its entities had in the user's files."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock import Ids

ONLY_TYPE = "entity"
_ID_PARTS = ("text", "offsets")


class Relation(NamedTuple):
    """A relation's name, and the types of its source and its target."""

    name: str
    lhs: str
    rhs: str


@dataclass(frozen=True)
class Graph:
    """A graph's types of entity, with their sizes, and its relations."""

    entities: Mapping[str, int]
    """Each type's number of rows."""
    relations: Sequence[Relation]
    folder: Path | None = None
    """Where its edges and ids were prepared."""

    def ids(self) -> dict[str, Ids]:
        """By type. There are none if the files had row numbers."""
        if self.folder is None or not _ids_file(self.folder, 0, "text").exists():
            return {}
        return {
            name: Ids(*(np.load(_ids_file(self.folder, n, part), "c") for part in _ID_PARTS))
            for n, name in enumerate(self.entities)
        }

    def types_of_ends(self) -> NDArray[np.int64]:
        """For each relation, the numbers of its two types."""
        numbers = {name: number for number, name in enumerate(self.entities)}
        return np.array([(numbers[r.lhs], numbers[r.rhs]) for r in self.relations], np.int64)

    def as_data(self) -> dict[str, Any]:
        return {
            "entities": [list(pair) for pair in self.entities.items()],
            "relations": [list(relation) for relation in self.relations],
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any], folder: Path | None = None) -> "Graph":
        return cls(dict(data["entities"]), [Relation(*r) for r in data["relations"]], folder)

    def save(self, folder: Path) -> None:
        """All but the edges."""
        (folder / "graph.json").write_text(json.dumps(self.as_data()), "utf-8")
        for file in self.folder.glob("ids-*.npy") if self.folder else ():
            shutil.copyfile(file, folder / file.name)

    @classmethod
    def load(cls, folder: Path) -> "Graph":
        return cls.from_data(json.loads((folder / "graph.json").read_bytes()), folder)


def _ids_file(folder: Path, type_number: int, part: str) -> Path:
    return folder / f"ids-{type_number}-{part}.npy"


def save_ids(folder: Path, type_number: int, ids: Ids) -> None:
    for part in _ID_PARTS:
        np.save(_ids_file(folder, type_number, part), getattr(ids, part))


class Declared(NamedTuple):
    """What the settings say. The files give the rest."""

    entities: dict[str, int | None]
    relations: list[Relation] | None

    @classmethod
    def checked(
        cls,
        entities: Mapping[str, int | None] | Sequence[str] | None,
        relations: Sequence[Mapping[str, Any]] | None,
    ) -> "Declared":
        listed = [_relation(n, entry) for n, entry in enumerate(relations or ())]
        used = [name for relation in listed for name in relation[1:]]
        types: dict[str, int | None] = dict.fromkeys(entities or used or [ONLY_TYPE])
        types |= entities if isinstance(entities, Mapping) else {}
        for name, rows in types.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise oarlock.InputError(f"entities: name '{name}' with letters, digits, _ and -.")
            if rows is not None and not 0 < rows < 2**48:
                raise oarlock.InputError(f"entities.{name} cannot have {rows:,} rows.")
            if listed and name not in used:
                raise oarlock.InputError(f"entities.{name} is in no relation.")
        if unknown := [name for name in used if name not in types]:
            raise oarlock.InputError(
                f"relations: '{unknown[0]}' is not among the entities: {', '.join(types)}."
            )
        names = [relation.name for relation in listed]
        if len(set(names)) < len(names):
            raise oarlock.InputError(f"relations: two are named '{max(names, key=names.count)}'.")
        if len(types) > 1 and not listed:
            raise oarlock.InputError(
                "relations is missing: with several entity types, list each relation as "
                "{name: likes, lhs: user, rhs: film}."
            )
        return cls(types, listed or None)


def _relation(number: int, entry: Mapping[str, Any]) -> Relation:
    if not isinstance(entry, Mapping) or set(entry) != set(Relation._fields):
        raise oarlock.InputError(
            f"relations.{number} is {entry!r}. Write {{name: likes, lhs: user, rhs: film}}."
        )
    return Relation(*(str(entry[field]) for field in Relation._fields))
