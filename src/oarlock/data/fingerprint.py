"""Fingerprints a dataset, so that a resumed run or a reader notices when the data is different.

A fingerprint is JSON data, which checkpoints store. It has some of these keys:

- `size`: the number of samples in an epoch.
- `own`: the dataset's own `fingerprint` attribute.
- `exact` and `floats`: a digest of 64 samples, if the dataset has no fingerprint of its own.
- `held`: a digest of each tensor, array, table, list and file that the dataset object holds.

Two fingerprints are compared only by the keys that both have.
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
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oarlock.data.digest import Digest, DigestSummary, Fingerprint, summaries_differ
from oarlock.data.sources import DataSource, IndexedSource, is_collated
from oarlock.data.transfer import map_tensors
from oarlock.io.cache import file_digests, file_stamp
from oarlock.patching import patch
from oarlock.random.seeds import seed_generators
from oarlock.secrets import DISTINCT_LENGTH, placeholders, redact

_SAMPLE_COUNT = 64
_MAX_SAMPLE_FIELDS = 16
_SAMPLE_TOLERANCE = 1e-5

# A list at least this long is digested as data. A shorter one may be the dataset's bookkeeping, so
# its items are examined one by one.
_MIN_DATA_ITEMS = 64
_MAX_DEPTH = 8
_MAX_PATH_LENGTH = 4096
# Attributes with such names change while a dataset is read, and say nothing about its content.
_IGNORED_NAME = re.compile(r"cache|memo\b|(^|_)(log|logger|seen|calls)($|_)", re.IGNORECASE)
_CODE_TYPES = (type, types.ModuleType, types.FunctionType, types.MethodType)


def compute_fingerprint(source: DataSource, in_full: bool = True) -> Fingerprint:
    """Returns the fingerprint of a source's dataset.

    Args:
        source: The source.
        in_full: Whether to digest the arrays and files that the dataset holds too (the key `held`).
            That finds changes which the 64 samples would miss.
    """
    if source.known_fingerprint is not None:
        return source.known_fingerprint
    fingerprint: Fingerprint = {"size": source.size}
    # The contents come first, because reading samples may add to the dataset's attributes.
    contents = None
    if in_full and isinstance(source, IndexedSource):
        contents = _DatasetContents(source.dataset)
    opened_files: set[str] = set()
    own = getattr(source.dataset, "fingerprint", None)
    if own is not None:
        text = str(own() if callable(own) else own)
        fingerprint["own"] = redact(text, placeholders(DISTINCT_LENGTH))
    elif isinstance(source, IndexedSource):
        with source.context:
            last = len(source.dataset) - 1
        indices = sorted({last * n // (_SAMPLE_COUNT - 1) for n in range(_SAMPLE_COUNT)})
        with source.context, _record_opened_files() as opened_files:
            # A dataset with a random generator of its own gives other samples at each read. Reading
            # a few samples twice detects that, and then no samples are digested.
            if _digest_samples(source, indices[:4]) == _digest_samples(source, indices[:4]):
                fingerprint.update(_digest_samples(source, indices))
    if contents is not None:
        fingerprint["held"] = contents.summaries(opened_files)
    return fingerprint


def describe_difference(saved: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Returns a phrase that says how two fingerprints differ, or None if they match."""
    if saved["size"] != now["size"]:
        return f"it had {saved['size']} samples, and has {now['size']}"
    common = saved.keys() & now.keys()
    if "own" in common and saved["own"] != now["own"]:
        return "its content differs"
    if "exact" in common and summaries_differ(saved, now, _SAMPLE_TOLERANCE):
        return "its content differs"
    if "held" in common:
        for key in sorted(saved["held"].keys() & now["held"].keys()):
            if summaries_differ(saved["held"][key], now["held"][key]):
                return f"its content differs, in {key.strip() or 'its samples'}"
    return None


def digests_by_position(positions: range, samples: Any) -> dict[int, str]:
    """Returns an exact hash of each sample that a source has passed to its `observe` hook."""
    if is_collated(samples, len(positions)):
        # A field that joins the samples, as the edges of graphs do, has no rows to compare.
        rows = ((), (len(positions),))
        samples = map_tensors(lambda x: x if x.shape[:1] in rows else x.new_zeros(()), samples)
        samples = [row_of_batch(samples, row) for row in range(len(positions))]
    return {
        position: _hash_sample(sample) for position, sample in zip(positions, samples, strict=False)
    }


def row_of_batch(batch: object, row: int) -> object:
    """Returns one sample of a batch that `__getitems__` has made."""
    return map_tensors(lambda field: field[row] if field.ndim else field, batch)


def _hash_sample(sample: object) -> str:
    """Hashes a sample with no tolerance for rounding, for comparisons on one machine."""
    digest = hashlib.sha256()
    for leaf in _iter_sample_leaves(sample):
        if isinstance(leaf, Tensor):
            digest.update(leaf.flatten().contiguous().view(torch.uint8).numpy().data)
        else:
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def _digest_samples(source: IndexedSource, indices: list[int]) -> DigestSummary:
    """Digests the samples at `indices`, each read with the generators seeded by its index.

    This works like `Digest`, but gives different numbers. It cannot be replaced with `Digest`,
    because existing checkpoints store these numbers.
    """
    exact = hashlib.sha256()
    # Each field has its own weighted sum and norm, so that large values in one field cannot hide a
    # change to small values in another.
    sums_by_field: dict[int, list[float]] = {}
    generator = torch.Generator().manual_seed(0)
    for index in indices:
        seed_generators(index)
        for field, leaf in enumerate(_iter_sample_leaves(source.sample(index))):
            if not isinstance(leaf, Tensor):
                exact.update(repr(leaf).encode())
                continue
            exact.update(repr(list(leaf.shape)).encode())
            if leaf.is_floating_point():
                values = leaf.double().nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
                weights = values.new_empty(values.shape).uniform_(generator=generator) - 0.5
                sums = sums_by_field.setdefault(min(field, _MAX_SAMPLE_FIELDS), [0.0, 0.0])
                sums[0] += (values * weights).sum().item()
                sums[1] = math.hypot(sums[1], values.norm().item())
            else:
                exact.update(leaf.numpy().tobytes())
    return {"exact": exact.hexdigest(), "floats": list(sums_by_field.values())}


def _iter_sample_leaves(value: object) -> Iterator[object]:
    """Yields the tensors and scalars in a sample, with floats and float arrays as tensors.

    Absolute paths are left out, because they change when the data is only moved.
    """
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, Mapping):
        value = [value[name] for name in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _iter_sample_leaves(item)
    elif isinstance(value, Tensor):
        if value.layout == torch.strided:
            yield value.detach().cpu().resolve_conj()
    elif isinstance(value, float) or hasattr(value, "__array_interface__"):
        array = np.array(value)
        if array.dtype.kind == "f":
            yield torch.from_numpy(array.astype(float))
        elif array.dtype.kind == "O":  # An object array's bytes are only memory addresses.
            yield None
        else:
            yield array.tobytes()
    elif isinstance(value, int | bytes) or (isinstance(value, str) and not value.startswith("/")):
        yield value


@contextlib.contextmanager
def _record_opened_files() -> Iterator[set[str]]:
    """Yields a set that collects the path of each file that `open` opens for reading.

    That includes the files which Pillow and NumPy load, since they call `open` too.
    """
    opened: set[str] = set()
    original_open: Callable[..., object] = builtins.open

    def recording_open(file: object, mode: str = "r", *args: object, **kwargs: object) -> object:
        if isinstance(file, str | os.PathLike) and set(mode) <= set("rbt"):
            opened.add(os.path.abspath(file))  # noqa: PTH100
        return original_open(file, mode, *args, **kwargs)

    with patch(builtins, open=recording_open), patch(io, open=recording_open):
        yield opened


class _DatasetContents:
    """Walks a dataset's attributes, and digests the data and the files that it finds.

    Each digest is keyed by the path of its attribute, such as `dataset.targets`. Only keys that
    both fingerprints have are compared, so adding an attribute to the dataset's code is no change
    of data.
    """

    def __init__(self, dataset: object) -> None:
        self._digests: dict[str, Digest] = {}
        self._files: dict[str, list[Path]] = {}
        self._folders: dict[str, Path] = {}
        self._visited: dict[int, object] = {}  # It holds the objects, so that no id is reused.
        self._walk("", dataset, 0)

    def summaries(self, opened_files: Collection[str]) -> dict[str, DigestSummary]:
        """Digests the files that were found, and returns all the digests by attribute path.

        Args:
            opened_files: The files that reading some samples opened. In a folder that the dataset
                names, only the files with the same suffixes as these are digested.
        """
        for key, folder in self._folders.items():
            paths = map(Path, opened_files)
            suffixes = {path.suffix for path in paths if path.is_relative_to(folder)}
            if suffixes:
                self._files[key] = sorted(_files_with_suffixes(folder, suffixes))
        for key, files in self._files.items():
            digest = Digest()
            digest.add(file_digests(files, list(map(file_stamp, files))))
            self._digests[f"{key} files"] = digest
        return {key.lstrip("."): digest.summary() for key, digest in self._digests.items()}

    def _add(self, key: str, value: object) -> None:
        self._digests.setdefault(key, Digest()).add(value)

    def _walk(self, key: str, value: object, depth: int) -> None:
        if isinstance(value, str | os.PathLike):
            self._record_path(key, value)
            return
        if depth > _MAX_DEPTH or id(value) in self._visited or isinstance(value, _CODE_TYPES):
            return
        self._visited[id(value)] = value
        for name, child in self._digest_or_open(key, value):
            if not _IGNORED_NAME.search(name):
                self._walk(f"{key}.{name}", child, depth + 1)

    def _digest_or_open(self, key: str, value: Any) -> list[tuple[str, object]]:
        """Digests a value that is itself data. For any other value, returns its named children."""
        # A dataset can hold these libraries' objects only if it has imported them.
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
            if not value.cache_files:  # The table is in memory.
                return [("table", value.data.table)]
        elif type(value).__module__ == "pyarrow.lib" and hasattr(value, "to_batches"):
            for batch in value.to_batches(1 << 12):
                self._add_items(key, batch.to_pylist())
        elif isinstance(value, list | tuple | Mapping):
            pairs: Iterable[tuple[object, object]]
            pairs = value.items() if isinstance(value, Mapping) else enumerate(value)
            if len(value) < _MIN_DATA_ITEMS:
                return [(str(name), item) for name, item in pairs]
            if isinstance(value, Mapping):  # Its order may come from a set, and so may vary.
                pairs = sorted(pairs, key=lambda pair: str(pair[0]))
            self._add_items(f"{key}[{len(value)}]", [item for _, item in pairs])
        elif _has_own_fingerprint(value):
            own = value.fingerprint
            if key:  # The outermost dataset's fingerprint is already under the key `own`.
                self._add(key, str(own() if callable(own) else own))
            self._files[key] = list(map(Path, getattr(value, "data_files", ())))
        else:
            return list(_instance_attributes(value).items())
        return []

    def _add_items(self, key: str, items: list[object]) -> None:
        """Digests a long list of samples, with any files and datasets among them."""
        if set(map(type, items)) in ({int}, {float}):
            self._add(key, items)
            return
        # Checking whether each string of a corpus is a file's path would be slow, so the items are
        # checked only if the first item names a file.
        names_files = bool(_files_named_by(items[0]))
        for number, item in enumerate(items):
            is_dataset = hasattr(item, "__len__") and hasattr(item, "__getitem__")
            if is_dataset and _instance_attributes(item):
                self._walk(f"{key}.{number}", item, _MAX_DEPTH - 3)
            self._add(key, item)
            if names_files:
                self._files.setdefault(key, []).extend(_files_named_by(item))

    def _record_path(self, key: str, path: str | os.PathLike[str]) -> None:
        """Records a text attribute that names a file or a folder, and ignores any other."""
        if _is_readable_file(path):
            self._files[key] = [Path(path)]
        elif os.path.isdir(path):  # noqa: PTH112
            self._folders[key] = Path(os.path.abspath(path))  # noqa: PTH100


def _instance_attributes(value: object) -> dict[str, object]:
    """Returns an object's `__dict__`, without triggering a property or a lazy proxy."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _has_own_fingerprint(value: object) -> bool:
    on_class = getattr(type(value), "fingerprint", None)
    return _instance_attributes(value).get("fingerprint", on_class) is not None


def _files_named_by(sample: object) -> list[Path]:
    """Returns the files whose paths are the sample itself, or among its first fields."""
    if isinstance(sample, dict):
        fields = list(sample.values())[:_MIN_DATA_ITEMS]
    elif isinstance(sample, list | tuple):
        fields = list(sample[:_MIN_DATA_ITEMS])
    else:
        fields = [sample]
    texts = (field for field in fields if isinstance(field, str | os.PathLike))
    return [Path(text) for text in texts if _is_readable_file(text)]


def _is_readable_file(path: str | os.PathLike[str]) -> bool:
    """Returns whether a text is the path of a readable file.

    A string with no "/" and no ".", such as "train", never counts, even if a file has that name.
    """
    name = os.fspath(path)
    looks_like_path = not isinstance(path, str) or "/" in name or "." in name
    if not looks_like_path or len(name) >= _MAX_PATH_LENGTH:
        return False
    return os.path.isfile(name) and os.access(name, os.R_OK)  # noqa: PTH113


def _files_with_suffixes(folder: Path, suffixes: set[str]) -> Iterator[Path]:
    """Yields the matching files under a folder, skipping hidden entries and run folders."""
    for parent, subfolders, names in os.walk(folder):
        if "progress.json" in names:  # It is a run folder.
            subfolders.clear()
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files = (Path(parent, name) for name in names if not name.startswith("."))
        yield from (file for file in files if file.suffix in suffixes and file.is_file())
