"""`WeightSource`, the interface to named tensors that are read on demand, and its basic kinds.

The sources here read from memory, from a checkpoint and from safetensors files. The other modules
of this package have sources that convert the tensors of another source.
"""

import abc
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.staging import CHUNK_BYTES
from oarlock.distributed.shards import LocalShard, ShardPiece
from oarlock.errors import InputError, join_names
from oarlock.io.files import explain_os_errors, read_json_object
from oarlock.settings.schema import WeightsKind

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# A checkpoint stores the trained weights and their moving average under these prefixes.
MODEL_PREFIX = "model/"
EMA_PREFIX = "ema/"
_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")


class WeightSource(abc.ABC):
    """A `state_dict` whose shapes are known at once, and whose values are read on demand.

    Attributes:
        meta_tensors: Each tensor's shape and dtype, as a tensor on the meta device, by its name.
    """

    meta_tensors: dict[str, Tensor]

    @abc.abstractmethod
    def read(self, name: str) -> Tensor:
        """Returns a whole tensor."""

    def read_into(self, name: str, shard: LocalShard) -> None:
        """Fills a rank's shard of a tensor. A subclass may do so without reading the rest."""
        shard.copy_from(self.read(name))

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """Yields a tensor as consecutive blocks of rows, each with the index of its first row."""
        yield 0, self.read(name)


class TensorWeights(WeightSource):
    """Tensors that are already in memory."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.meta_tensors = {name: tensor.to("meta") for name, tensor in tensors.items()}

    def read(self, name: str) -> Tensor:
        """Returns a copy of a tensor."""
        return self._tensors[name].clone()

    def read_into(self, name: str, shard: LocalShard) -> None:
        """Fills a rank's shard without copying the whole tensor first."""
        shard.copy_from(self._tensors[name])


class CheckpointWeights(WeightSource):
    """The model's `state_dict` in a checkpoint, with a tied weight under each of its names.

    Args:
        checkpoint: The checkpoint.
        kind: `ema` to read the averaged weights in place of the trained ones.
    """

    def __init__(self, checkpoint: Checkpoint, kind: WeightsKind | None = None) -> None:
        self._checkpoint = checkpoint
        self._keys: dict[str, str] = {}
        self.meta_tensors = {}
        for name, stored_as in checkpoint.metadata["names"].items():
            if MODEL_PREFIX + stored_as in checkpoint.tensors:
                key = weight_key(checkpoint, stored_as, kind)
                stored = checkpoint.tensors[key]
                self._keys[name] = key
                self.meta_tensors[name] = torch.empty(
                    stored.shape, dtype=stored.dtype, device="meta"
                )

    def read(self, name: str) -> Tensor:
        """Returns a whole tensor."""
        return self._checkpoint.read(self._keys[name])

    def read_into(self, name: str, shard: LocalShard) -> None:
        """Fills a rank's shard from the stored chunks that overlap it."""
        self._checkpoint.read_into(self._keys[name], shard)

    def rows(self, name: str, span: slice) -> Tensor:
        """Returns a range of a tensor's rows."""
        meta = self.meta_tensors[name]
        rows = torch.empty_like(meta[span], device="cpu")
        start, _, _ = span.indices(len(meta))
        offsets = (start,) + (0,) * (meta.ndim - 1)
        self.read_into(name, LocalShard(tuple(meta.shape), rows, [ShardPiece(offsets, rows)]))
        return rows

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """Yields blocks of about `CHUNK_BYTES`, each with the index of its first row."""
        meta = self.meta_tensors[name]
        if meta.nbytes <= CHUNK_BYTES:
            yield 0, self.read(name)
            return
        rows_per_block = max(1, CHUNK_BYTES // meta[0].nbytes)
        for start in range(0, len(meta), rows_per_block):
            yield start, self.rows(name, slice(start, start + rows_per_block))


def choose_weights_kind(checkpoint: Checkpoint, wanted: WeightsKind | None) -> WeightsKind | None:
    """Returns whether to read the `ema` or the `trained` weights.

    That is `wanted`, or by default the kind that the run evaluated. For a run that kept no moving
    average, the result is None, and asking for `ema` is an error.
    """
    evaluated = checkpoint.metadata["evaluated_weights"]
    if evaluated is not None:
        return wanted or evaluated
    if wanted == "ema":
        raise InputError(f"{checkpoint.location} has no 'ema' weights: the run kept no average.")
    return None


def weight_key(checkpoint: Checkpoint, name: str, kind: WeightsKind | None) -> str:
    """Returns the checkpoint's key for a weight, or for its average if `kind` is `ema`.

    Buffers and frozen parameters have no average, so they have the same key for either kind.
    """
    if kind == "ema" and EMA_PREFIX + name in checkpoint.tensors:
        return EMA_PREFIX + name
    return MODEL_PREFIX + name


class SafetensorsWeights(WeightSource):
    """The tensors in safetensors files.

    Args:
        path: A safetensors file, a JSON index of such files, or a folder that holds either.
    """

    def __init__(self, path: Path) -> None:
        self.meta_tensors = {}
        self._files: dict[str, Path] = {}
        with explain_os_errors(f"Cannot read {path}"):
            if path.is_dir():
                path = _find_main_file(path)
            index = _read_index(path) if path.suffix == ".json" else {}
            files = sorted(set(index.values())) if index else [path]
            for file in files:
                for name, meta in _read_meta_tensors(file).items():
                    # If several files have a tensor of this name, the index decides.
                    if index.get(name, file) == file:
                        self.meta_tensors[name] = meta
                        self._files[name] = file
        if missing := next((name for name in index if name not in self.meta_tensors), None):
            raise InputError(
                f"{path} lists {missing} in {index[missing].name}, which does not have it."
            )

    def read(self, name: str) -> Tensor:
        """Returns a whole tensor."""
        with safe_open(self._files[name], "pt") as content:
            return content.get_tensor(name)

    def read_into(self, name: str, shard: LocalShard) -> None:
        """Fills a rank's shard, and reads only its slices of the file."""
        with safe_open(self._files[name], "pt") as content:
            for offsets, tensor in shard.pieces:
                extents = zip(offsets, tensor.shape, strict=True)
                slices = tuple(slice(start, start + size) for start, size in extents)
                if slices:
                    tensor.copy_(content.get_slice(name)[slices])
                else:  # A scalar has no dimension to slice.
                    tensor.copy_(content.get_tensor(name))


def adapter_as_model_error(source: Path | str) -> InputError:
    """Returns the error for a `peft` adapter that was named as a model's weights."""
    return InputError(
        f"{source} is an adapter, and not a model's weights. Start from the run that trained "
        "it, or from an export in which it is merged."
    )


def _find_main_file(folder: Path) -> Path:
    """Returns the weights file or index that `transformers` would read, or else the only one."""
    if (folder / "adapter_config.json").exists():
        raise adapter_as_model_error(folder)
    configured = read_json_object(folder / "config.json").get("transformers_weights")
    if isinstance(configured, str):
        return folder / Path(configured).name
    for pattern in (SINGLE_FILE, INDEX_FILE, "[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        matches = sorted(folder.glob(pattern))
        if len(matches) > 1:
            names = join_names(file.name for file in matches)
            raise InputError(f"{folder} has {names}. Name one of them.")
        if matches:
            return matches[0]
    pickles = sorted(file for file in folder.iterdir() if file.suffix in _PICKLE_SUFFIXES)
    advice = f" {_explain_unreadable_file(pickles[0], 'it is another kind')}" if pickles else ""
    raise InputError(
        f"{folder} is not a run, and has neither {SINGLE_FILE} nor {INDEX_FILE}.{advice}"
    )


def _read_index(path: Path) -> dict[str, Path]:
    """Returns the file that holds each tensor, according to an index."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        entries = read_json_object(path)["weight_map"]
        files = {name: path.with_name(file) for name, file in entries.items()}
        if files:
            return files
    raise InputError(f"{path} is not an index of safetensors files beside it.")


def _read_meta_tensors(file: Path) -> dict[str, Tensor]:
    """Returns the shape and the dtype of each tensor in a safetensors file."""
    # `safetensors` reports any file that it cannot open as missing. Opening the file here first
    # raises the real cause, such as a lack of permission.
    file.open("rb").close()
    try:
        with safe_open(file, "pt") as content:
            names = content.keys()
            # The file is memory-mapped, so this reads no values.
            return {name: content.get_tensor(name).to("meta") for name in names}
    except SafetensorError as error:
        raise InputError(_explain_unreadable_file(file, error)) from None


def _explain_unreadable_file(file: Path, cause: object) -> str:
    """Returns a message that says what a file is, if its first bytes tell, or else the `cause`."""
    with file.open("rb") as opened:
        first_bytes = opened.read(64)
    if first_bytes.startswith((b"PK\x03\x04", b"\x80")):  # `torch.save` writes a zip or a pickle.
        return (
            f"{file} is a pickle, which Oarlock never loads. If you trust it, convert it: "
            "safetensors.torch.save_file(torch.load(FILE, weights_only=True), 'model.safetensors')"
        )
    if first_bytes.startswith(b"version https://git-lfs"):
        return f"{file} is a Git LFS pointer, not the weights. Run: git lfs pull"
    return f"{file} is not a whole safetensors file: {cause}"
