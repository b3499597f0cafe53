"""Describes a graph: its entity types, its relations, and the ids that its entities have.

Each entity type has an embedding table of its own, and an entity is a row of that table. If the
user's files name their entities by text, those ids are saved, so that results can show the names.
"""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

import oarlock
from oarlock import Ids

DEFAULT_ENTITY_TYPE = "entity"
_ID_ARRAYS = ("text", "offsets")  # The fields of `Ids`. Each is saved in a file of its own.


class Relation(NamedTuple):
    """A relation's name, and the types of its source and its target."""

    name: str
    lhs: str
    rhs: str


class GraphData(TypedDict):
    """A `Graph` as JSON. `entities` is a list of `[name, rows]`, because its order matters."""

    entities: list[list[str | int]]
    relations: list[list[str]]


@dataclass(frozen=True)
class Graph:
    """A graph's types of entity, with their sizes, and its relations.

    Attributes:
        entities: The number of rows of each entity type. A type's number is its index here.
        relations: The relations. An edge's `rel` is an index into this list.
        folder: The folder that holds the graph's prepared edges and ids, if there is one.
    """

    entities: Mapping[str, int]
    relations: Sequence[Relation]
    folder: Path | None = None

    def ids(self) -> dict[str, Ids]:
        """Returns the text ids of each entity type, or `{}` if the files had row numbers."""
        if self.folder is None or not _ids_file(self.folder, 0, "text").exists():
            return {}
        ids = {}
        for number, name in enumerate(self.entities):
            files = [_ids_file(self.folder, number, array) for array in _ID_ARRAYS]
            ids[name] = Ids(*(np.load(file, mmap_mode="c") for file in files))
        return ids

    def end_types(self) -> NDArray[np.int64]:
        """Returns the indices of each relation's source and target type, as `[relations, 2]`."""
        numbers = {name: number for number, name in enumerate(self.entities)}
        return np.array([(numbers[r.lhs], numbers[r.rhs]) for r in self.relations], np.int64)

    def as_data(self) -> GraphData:
        """Returns the entity types and the relations as plain data, for JSON."""
        return {
            "entities": [[name, rows] for name, rows in self.entities.items()],
            "relations": [list(relation) for relation in self.relations],
        }

    @classmethod
    def from_data(cls, data: GraphData, folder: Path | None = None) -> "Graph":
        """Rebuilds a graph from the result of `as_data`."""
        entities = {str(name): int(rows) for name, rows in data["entities"]}
        relations = [Relation(*fields) for fields in data["relations"]]
        return cls(entities, relations, folder)

    def save(self, folder: Path) -> None:
        """Saves the entity types, the relations and the text ids, but not the edges.

        Oarlock calls this to store `${facts.graph}` with a run.
        """
        (folder / "graph.json").write_text(json.dumps(self.as_data()), "utf-8")
        if self.folder is not None:
            for file in self.folder.glob("ids-*.npy"):
                shutil.copyfile(file, folder / file.name)

    @classmethod
    def load(cls, folder: Path) -> "Graph":
        """Loads the graph that `save` wrote in a folder."""
        return cls.from_data(json.loads((folder / "graph.json").read_bytes()), folder)


def save_ids(folder: Path, type_number: int, ids: Ids) -> None:
    """Saves the text ids of one entity type, where `Graph.ids` finds them."""
    for array in _ID_ARRAYS:
        np.save(_ids_file(folder, type_number, array), getattr(ids, array))


def _ids_file(folder: Path, type_number: int, array: str) -> Path:
    return folder / f"ids-{type_number}-{array}.npy"


class DeclaredSchema(NamedTuple):
    """The entity types and relations that the settings declare. The files supply the rest.

    Attributes:
        entities: The number of rows of each type, or None where the files decide it.
        relations: The relations, or None if the training edges name them.
    """

    entities: dict[str, int | None]
    relations: list[Relation] | None

    @classmethod
    def from_settings(
        cls,
        entities: Mapping[str, int | None] | Sequence[str] | None,
        relations: Sequence[Mapping[str, Any]] | None,
    ) -> "DeclaredSchema":
        """Checks the arguments `entities` and `relations` of `Edges`, and fills in the defaults."""
        parsed = [_parse_relation(n, entry) for n, entry in enumerate(relations or ())]
        used_types = [name for relation in parsed for name in (relation.lhs, relation.rhs)]
        type_names = entities or used_types or [DEFAULT_ENTITY_TYPE]
        sizes: dict[str, int | None] = dict.fromkeys(type_names)
        if isinstance(entities, Mapping):
            sizes.update(entities)
        for name, rows in sizes.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise oarlock.InputError(f"entities: name '{name}' with letters, digits, _ and -.")
            if rows is not None and not 0 < rows < 2**48:
                raise oarlock.InputError(f"entities.{name} cannot have {rows:,} rows.")
            if parsed and name not in used_types:
                raise oarlock.InputError(f"entities.{name} is in no relation.")
        for name in used_types:
            if name not in sizes:
                raise oarlock.InputError(
                    f"relations: '{name}' is not among the entities: {', '.join(sizes)}."
                )
        names = [relation.name for relation in parsed]
        if len(set(names)) < len(names):
            raise oarlock.InputError(f"relations: two are named '{max(names, key=names.count)}'.")
        if len(sizes) > 1 and not parsed:
            raise oarlock.InputError(
                "relations is missing: with several entity types, list each relation as "
                "{name: likes, lhs: user, rhs: film}."
            )
        return cls(sizes, parsed or None)


def _parse_relation(index: int, entry: object) -> Relation:
    if not isinstance(entry, Mapping) or set(entry) != set(Relation._fields):
        raise oarlock.InputError(
            f"relations.{index} is {entry!r}. Write {{name: likes, lhs: user, rhs: film}}."
        )
    return Relation(*(str(entry[field]) for field in Relation._fields))
