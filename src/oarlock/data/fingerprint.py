"""Digests all that a dataset holds: tensors, arrays, tables and lists, and the files it names.

Tells whether a resumed run has the data that it was saved with.
"""

import builtins
import contextlib
import dataclasses
import hashlib
import io
import math
import os
import re
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.data.digest import Digest, summaries_differ
from oarlock.data.sources import DataSource, IndexedSource, is_collated
from oarlock.data.transfer import map_tensors
from oarlock.io.cache import file_digests, file_stamp
from oarlock.random.seeds import seed_generators
from oarlock.secrets import DISTINCT_LENGTH, placeholders, redact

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
            digest.add(file_digests(files, list(map(file_stamp, files))))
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


_SAMPLES = 64
_MOST_FIELDS = 16
_TOLERANCE_OF_SAMPLES = 1e-5


def compute_fingerprint(source: DataSource, in_full: bool = True) -> dict[str, Any]:
    """Returns the size, and the dataset's own `fingerprint` or else a digest of some samples.

    `in_full` adds digests of all that it holds, which the samples alone would not cover.
    """
    if source.given_fingerprint is not None:
        return source.given_fingerprint
    found: dict[str, Any] = {"size": source.size}
    holdings = Holdings(source.dataset) if in_full and isinstance(source, IndexedSource) else None
    opened: set[str] = set()
    own = getattr(source.dataset, "fingerprint", None)
    if own is not None:
        found["own"] = redact(str(own() if callable(own) else own), placeholders(DISTINCT_LENGTH))
    elif isinstance(source, IndexedSource):
        last = len(source.dataset) - 1
        indices = sorted({last * n // (_SAMPLES - 1) for n in range(_SAMPLES)})
        with noting_opened_files() as opened:
            # Samples that draw from a generator of their own say nothing of the data.
            if _digest(source, indices[:4]) == _digest(source, indices[:4]):
                found |= _digest(source, indices)
    return found | {"held": holdings.summaries(opened)} if holdings else found


def describe_difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    if saved["size"] != now["size"]:
        return f"it had {saved['size']} samples, and has {now['size']}"
    both = saved.keys() & now.keys()
    if "own" in both and saved["own"] != now["own"]:
        return "its content differs"
    if "exact" in both and summaries_differ(saved, now, _TOLERANCE_OF_SAMPLES):
        return "its content differs"
    for key in sorted(saved["held"].keys() & now["held"].keys()) if "held" in both else ():
        if summaries_differ(saved["held"][key], now["held"][key]):
            return f"its content differs, in {key.strip() or 'its samples'}"
    return None


def digests_by_position(positions: range, samples: Any) -> dict[int, str]:
    """Of what a source shows to its observer."""
    if is_collated(samples, len(positions)):
        samples = [_row(samples, number) for number in range(len(positions))]
    return {n: digest_of_sample(sample) for n, sample in zip(positions, samples, strict=False)}


def _row(batch: Any, number: int) -> Any:
    return map_tensors(lambda field: field[number] if field.ndim else field, batch)


def digest_of_sample(sample: Any) -> str:
    """Exact, for comparisons on one machine."""
    digest = hashlib.sha256()
    for leaf in _leaves(sample):
        is_tensor = isinstance(leaf, Tensor)
        digest.update(
            leaf.flatten().contiguous().view(torch.uint8).numpy()
            if is_tensor
            else repr(leaf).encode()
        )
    return digest.hexdigest()


def _digest(source: IndexedSource, indices: list[int]) -> dict[str, Any]:
    exact = hashlib.sha256()
    fields = dict[int, list[float]]()
    weights = torch.Generator().manual_seed(0)
    for index in indices:
        seed_generators(index)
        for number, leaf in enumerate(_leaves(source.sample(index))):
            if not isinstance(leaf, Tensor):
                exact.update(repr(leaf).encode())
                continue
            exact.update(repr(list(leaf.shape)).encode())
            if leaf.is_floating_point():
                values = leaf.double().nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
                factors = values.new_empty(values.shape).uniform_(generator=weights) - 0.5
                # Apart, or a large field would hide a change in a small one.
                sums = fields.setdefault(min(number, _MOST_FIELDS), [0.0, 0.0])
                sums[0] += (values * factors).sum().item()
                sums[1] = math.hypot(sums[1], values.norm().item())
            else:
                exact.update(leaf.numpy().tobytes())
    return {"exact": exact.hexdigest(), "floats": list(fields.values())}


def _leaves(value: Any) -> Iterator[Any]:
    """Text is left out if it is a path, which changes when the data is only moved."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = [value[name] for name in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, Tensor):
        if value.layout == torch.strided:
            yield value.detach().cpu().resolve_conj()
    elif isinstance(value, float) or hasattr(value, "__array_interface__"):
        array = np.array(value)
        yield (
            torch.from_numpy(array.astype(float))
            if array.dtype.kind == "f"
            else (array.tobytes() if array.dtype.kind != "O" else None)
        )
    elif isinstance(value, int | bytes) or (isinstance(value, str) and value[:1] != "/"):
        yield value
