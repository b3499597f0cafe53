"""Digests all that a dataset holds: tensors, arrays, tables and lists, and the files it names."""

import builtins
import contextlib
import io
import os
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from oarlock.data.cache.digests import digests_of, stamp_of
from oarlock.data.digest import Digest

# A shorter list may well be the dataset's own bookkeeping, so its items are looked at one by one.
_LEAST_ITEMS = 64
_MOST_DEPTH = 8
_LONGEST_PATH = 4096
_NO_DATA = re.compile(r"cache|memo\b|(^|_)(log|logger|seen|calls)($|_)", re.IGNORECASE)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


@contextlib.contextmanager
def noting_opened_files() -> Iterator[set[str]]:
    """Gives those that Python's `open` reads meanwhile, as it does for Pillow and NumPy."""
    opened: set[str] = set()
    plain = builtins.open

    def noting(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | os.PathLike) and set(mode) <= set("rbt"):
            opened.add(os.path.abspath(file))  # noqa: PTH100
        return plain(file, mode, *args, **kwargs)

    builtins.open = io.open = noting
    try:
        yield opened
    finally:
        builtins.open = io.open = plain


class Holdings:
    """Each part has a key of its own, so that a part which only one version has is passed over."""

    def __init__(self, dataset: Any) -> None:
        self._digests: dict[str, Digest] = {}
        self._files: dict[str, list[Path]] = {}
        self._folders: dict[str, Path] = {}
        self._seen: dict[int, Any] = {}
        self._walk("", dataset, 0)

    def summaries(self, opened: Collection[str]) -> dict[str, Any]:
        """In the dataset's folders, the files count that are like those which samples `opened`."""
        for key, folder in self._folders.items():
            suffixes = {Path(file).suffix for file in opened if Path(file).is_relative_to(folder)}
            if suffixes:
                self._files[key] = sorted(_files_like(folder, suffixes))
        for key, files in self._files.items():
            digest = self._digests[f"{key} files"] = Digest()
            digest.add(digests_of(files, list(map(stamp_of, files))))
        return {key.lstrip("."): digest.summary() for key, digest in self._digests.items()}

    def _add(self, key: str, value: Any) -> None:
        self._digests.setdefault(key, Digest()).add(value)

    def _walk(self, key: str, value: Any, depth: int) -> None:
        if isinstance(value, str | os.PathLike):
            self._note_path(key, value)
        elif depth <= _MOST_DEPTH and id(value) not in self._seen and not isinstance(value, _CODE):
            self._seen[id(value)] = value
            for name, part in self._parts(key, value):
                if not _NO_DATA.search(name):
                    self._walk(f"{key}.{name}", part, depth + 1)

    def _parts(self, key: str, value: Any) -> list[tuple[str, Any]]:
        """Digests what is data itself, and returns the parts of anything else."""
        pandas = sys.modules.get("pandas")
        datasets = sys.modules.get("datasets")
        if isinstance(value, np.memmap) and os.path.isfile(value.filename or ""):  # noqa: PTH113
            return [("mapped", str(value.filename))]
        if isinstance(value, Tensor | np.ndarray):
            self._add(key, value)
        elif pandas and isinstance(value, pandas.DataFrame | pandas.Series):
            for _, column in pandas.DataFrame(value).items():
                self._add(key, column.to_numpy())
        elif getattr(datasets, "Dataset", None) in type(value).__mro__:
            self._files[key] = [Path(file["filename"]) for file in value.cache_files]
            return [] if value.cache_files else [("table", value.data.table)]
        elif type(value).__module__ == "pyarrow.lib" and hasattr(value, "to_batches"):
            for batch in value.to_batches(1 << 12):
                self._add_items(key, batch.to_pylist())
        elif isinstance(value, list | tuple | Mapping):
            items: Any = value.items() if isinstance(value, Mapping) else enumerate(value)
            if len(value) < _LEAST_ITEMS:
                return [(str(name), item) for name, item in items]
            if isinstance(value, Mapping):  # Its order may be that of a set.
                items = sorted(items, key=lambda pair: str(pair[0]))
            self._add_items(f"{key}[{len(value)}]", [item for _, item in items])
        elif (
            _attributes(value).get("fingerprint", getattr(type(value), "fingerprint", None)) is None
        ):
            return list(_attributes(value).items())
        else:
            own = value.fingerprint
            if key:  # The outermost is compared as it is.
                self._add(key, str(own() if callable(own) else own))
            self._files[key] = list(map(Path, getattr(value, "data_files", ())))
        return []

    def _add_items(self, key: str, items: list[Any]) -> None:
        if set(map(type, items)) in ({int}, {float}):
            self._add(key, items)
            return
        # Asking the file system about every text of a corpus would take long.
        has_paths = any(map(_file_at, _texts_in(items[0])))
        for number, item in enumerate(items):
            if hasattr(item, "__len__") and hasattr(item, "__getitem__") and _attributes(item):
                self._walk(f"{key}.{number}", item, _MOST_DEPTH - 3)
            self._add(key, item)
            if has_paths:
                self._files.setdefault(key, []).extend(filter(None, map(_file_at, _texts_in(item))))

    def _note_path(self, key: str, path: str | os.PathLike[str]) -> None:
        if file := _file_at(path):
            self._files[key] = [file]
        elif os.path.isdir(path):  # noqa: PTH112
            self._folders[key] = Path(os.path.abspath(path))  # noqa: PTH100


def _attributes(value: Any) -> dict[str, Any]:
    """Returns them without waking a property or a lazy object."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _texts_in(item: Any) -> list[Any]:
    fields = item if isinstance(item, list | tuple) else [item]
    fields = list(item.values()) if isinstance(item, dict) else fields
    return [field for field in fields[:_LEAST_ITEMS] if isinstance(field, str | os.PathLike)]


def _file_at(path: str | os.PathLike[str]) -> Path | None:
    """A bare word, such as a split's name, is not taken for the file that happens to have it."""
    name = os.fspath(path)
    is_path = not isinstance(path, str) or "/" in name or "." in name
    is_file = is_path and len(name) < _LONGEST_PATH and os.path.isfile(name)  # noqa: PTH113
    return Path(name) if is_file and os.access(name, os.R_OK) else None


def _files_like(folder: Path, suffixes: set[str]) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        if "progress.json" in names:  # A run folder.
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        files = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (file for file in files if file.suffix in suffixes and file.is_file())
