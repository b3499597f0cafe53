"""Named tensors that are read one at a time: from safetensors files, or from a checkpoint."""

import abc
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.staging import CHUNK_BYTES
from oarlock.errors import InputError
from oarlock.mesh.parts import Part, Piece
from oarlock.settings.schema import WeightsKind

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
MODEL, AVERAGE = "model/", "ema/"


class Weights(abc.ABC):
    forms: dict[str, Tensor]
    """Each name's shape and dtype, as a tensor on the meta device."""

    @abc.abstractmethod
    def read(self, name: str) -> Tensor: ...

    def read_into(self, name: str, part: Part) -> None:
        part.copy_from(self.read(name))

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """Its rows in order, each block with the number of its first."""
        yield 0, self.read(name)


class TensorWeights(Weights):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.forms = {name: tensor.to("meta") for name, tensor in tensors.items()}

    def read(self, name: str) -> Tensor:
        return self._tensors[name].clone()

    def read_into(self, name: str, part: Part) -> None:
        part.copy_from(self._tensors[name])


def chosen_weights(checkpoint: Checkpoint, wanted: WeightsKind | None) -> WeightsKind | None:
    """By default those that the run evaluates. None if it has no average, and so no choice."""
    measured = checkpoint.run.get("measured")
    if wanted == "ema" and measured is None:
        raise InputError(f"{checkpoint.location} has no 'ema' weights: the run kept no average.")
    return measured and (wanted or measured)


def weight_key(checkpoint: Checkpoint, name: str, kind: WeightsKind | None) -> str:
    """Buffers and frozen parameters have no average."""
    return (
        AVERAGE + name if kind == "ema" and AVERAGE + name in checkpoint.tensors else MODEL + name
    )


class CheckpointWeights(Weights):
    """The model's `state_dict`, with a tied weight under each of its names."""

    def __init__(self, checkpoint: Checkpoint, kind: WeightsKind | None = None) -> None:
        self._checkpoint = checkpoint
        names = checkpoint.run["names"]
        self._keys = {
            n: weight_key(checkpoint, first, kind)
            for n, first in names.items()
            if MODEL + first in checkpoint.tensors
        }
        stored = {name: checkpoint.tensors[key] for name, key in self._keys.items()}
        self.forms = {
            n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in stored.items()
        }

    def read(self, name: str) -> Tensor:
        return self._checkpoint.read(self._keys[name])

    def read_into(self, name: str, part: Part) -> None:
        self._checkpoint.read_into(self._keys[name], part)

    def rows(self, name: str, span: slice) -> Tensor:
        form = self.forms[name]
        rows = torch.empty_like(form[span], device="cpu")
        offsets = (span.indices(len(form))[0], *[0] * (form.ndim - 1))
        self.read_into(name, Part(tuple(form.shape), rows, [Piece(offsets, rows)]))
        return rows

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        form = self.forms[name]
        if form.nbytes <= CHUNK_BYTES:
            yield 0, self.read(name)
            return
        length = max(1, CHUNK_BYTES // form[0].nbytes)
        for first in range(0, len(form), length):
            yield first, self.rows(name, slice(first, first + length))


class SafetensorsWeights(Weights):
    """A file, an index of shards, or a folder with either under its usual name."""

    def __init__(self, path: Path) -> None:
        self.forms, self._files = {}, {}
        for file in _files_of(path):
            try:
                with safe_open(file, "pt") as content:
                    for name in content.keys():  # noqa: SIM118
                        # Mapped, so no value is read.
                        self.forms[name], self._files[name] = (
                            content.get_tensor(name).to("meta"),
                            file,
                        )
            except SafetensorError as error:
                raise InputError(_not_safetensors(file, error)) from None
            except OSError as error:
                raise InputError(f"Cannot read {file}: {error}") from None

    def read(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as content:
            return content.get_tensor(name)

    def read_into(self, name: str, part: Part) -> None:
        with safe_open(self._files[name], "pt") as content:
            for offsets, tensor in part.pieces:
                box = tuple(slice(a, a + n) for a, n in zip(offsets, tensor.shape, strict=True))
                tensor.copy_(content.get_slice(name)[box] if box else content.get_tensor(name))


def _files_of(path: Path) -> list[Path]:
    if path.is_dir():
        found = [file for file in (path / INDEX, path / SINGLE_FILE) if file.exists()]
        found = (
            found
            or sorted(path.glob("*.safetensors.index.json"))[:2]
            or sorted(path.glob("*.safetensors"))
        )
        if not found or (len(found) > 1 and found[0].name != INDEX):
            raise InputError(f"{path} is not a run, and has neither {SINGLE_FILE} nor {INDEX}.")
        path = found[0]
    if path.suffix != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.with_name(name) for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is not an index of safetensors files beside it.") from None


def _not_safetensors(file: Path, error: Exception) -> str:
    with file.open("rb") as opened:
        start = opened.read(64)
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return (
            f"{file} is a pickle, which Oarlock never loads. If you trust it, convert it: "
            "safetensors.torch.save_file(torch.load(FILE, weights_only=True), 'model.safetensors')"
        )
    if start.startswith(b"version https://git-lfs"):
        return f"{file} is a Git LFS pointer, not the weights. Run: git lfs pull"
    return f"{file} is not a whole safetensors file: {error}"
