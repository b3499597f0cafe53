"""Named tensors that are read one at a time: from safetensors files, or from a checkpoint."""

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
INDEX = "model.safetensors.index.json"
MODEL_PREFIX = "model/"
EMA_PREFIX = "ema/"
_PICKLES = (".bin", ".ckpt", ".pt", ".pth")


class WeightSource(abc.ABC):
    meta_tensors: dict[str, Tensor]
    """Each name's shape and dtype, as a tensor on the meta device."""

    @abc.abstractmethod
    def read(self, name: str) -> Tensor: ...

    def read_into(self, name: str, part: LocalShard) -> None:
        part.copy_from(self.read(name))

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        """Its rows in order, each block with the number of its first."""
        yield 0, self.read(name)


class TensorWeights(WeightSource):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.meta_tensors = {name: tensor.to("meta") for name, tensor in tensors.items()}

    def read(self, name: str) -> Tensor:
        return self._tensors[name].clone()

    def read_into(self, name: str, part: LocalShard) -> None:
        part.copy_from(self._tensors[name])


def choose_weights_kind(checkpoint: Checkpoint, wanted: WeightsKind | None) -> WeightsKind | None:
    """By default those that the run evaluates. None if it has no average, and so no choice."""
    evaluated = checkpoint.metadata["evaluated_weights"]
    if wanted == "ema" and evaluated is None:
        raise InputError(f"{checkpoint.location} has no 'ema' weights: the run kept no average.")
    return evaluated and (wanted or evaluated)


def weight_key(checkpoint: Checkpoint, name: str, kind: WeightsKind | None) -> str:
    """Buffers and frozen parameters have no average."""
    return (
        EMA_PREFIX + name
        if kind == "ema" and EMA_PREFIX + name in checkpoint.tensors
        else MODEL_PREFIX + name
    )


class CheckpointWeights(WeightSource):
    """The model's `state_dict`, with a tied weight under each of its names."""

    def __init__(self, checkpoint: Checkpoint, kind: WeightsKind | None = None) -> None:
        self._checkpoint = checkpoint
        names = checkpoint.metadata["names"]
        self._keys = {
            n: weight_key(checkpoint, first, kind)
            for n, first in names.items()
            if MODEL_PREFIX + first in checkpoint.tensors
        }
        stored = {name: checkpoint.tensors[key] for name, key in self._keys.items()}
        self.meta_tensors = {
            n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in stored.items()
        }

    def read(self, name: str) -> Tensor:
        return self._checkpoint.read(self._keys[name])

    def read_into(self, name: str, part: LocalShard) -> None:
        self._checkpoint.read_into(self._keys[name], part)

    def rows(self, name: str, span: slice) -> Tensor:
        form = self.meta_tensors[name]
        rows = torch.empty_like(form[span], device="cpu")
        offsets = (span.indices(len(form))[0], *[0] * (form.ndim - 1))
        self.read_into(name, LocalShard(tuple(form.shape), rows, [ShardPiece(offsets, rows)]))
        return rows

    def blocks(self, name: str) -> Iterator[tuple[int, Tensor]]:
        form = self.meta_tensors[name]
        if form.nbytes <= CHUNK_BYTES:
            yield 0, self.read(name)
            return
        length = max(1, CHUNK_BYTES // form[0].nbytes)
        for first in range(0, len(form), length):
            yield first, self.rows(name, slice(first, first + length))


class SafetensorsWeights(WeightSource):
    """A file, an index of shards, or a folder with either under its usual name."""

    def __init__(self, path: Path) -> None:
        self.meta_tensors = {}
        self._files = dict[str, Path]()
        with explain_os_errors(f"Cannot read {path}"):
            path = _main_file(path) if path.is_dir() else path
            places = _places_in(path) if path.suffix == ".json" else {}
            for file in sorted(set(places.values())) or [path]:
                # An index decides between files that have the same name.
                forms = {n: f for n, f in _forms_in(file).items() if places.get(n, file) == file}
                self.meta_tensors |= forms
                self._files |= dict.fromkeys(forms, file)
        if lost := next((name for name in places if name not in self.meta_tensors), None):
            raise InputError(f"{path} lists {lost} in {places[lost].name}, which does not have it.")

    def read(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as content:
            return content.get_tensor(name)

    def read_into(self, name: str, part: LocalShard) -> None:
        with safe_open(self._files[name], "pt") as content:
            for offsets, tensor in part.pieces:
                box = tuple(slice(a, a + n) for a, n in zip(offsets, tensor.shape, strict=True))
                tensor.copy_(content.get_slice(name)[box] if box else content.get_tensor(name))


def adapter_error(source: Path | str) -> InputError:
    """Returns the error for a `peft` adapter that was named as a model's weights."""
    return InputError(
        f"{source} is an adapter, and not a model's weights. Start from the run that trained "
        "it, or from an export in which it is merged."
    )


def _main_file(folder: Path) -> Path:
    """Returns the one that `transformers` would read, or else the only one."""
    if (folder / "adapter_config.json").exists():
        raise adapter_error(folder)
    if isinstance(
        named := read_json_object(folder / "config.json").get("transformers_weights"), str
    ):
        return folder / Path(named).name
    for pattern in (SINGLE_FILE, INDEX, "[!.]*.safetensors.index.json", "[!.]*.safetensors"):
        if len(found := sorted(folder.glob(pattern))) > 1:
            raise InputError(f"{folder} has {join_names(f.name for f in found)}. Name one of them.")
        if found:
            return found[0]
    pickles = sorted(file for file in folder.iterdir() if file.suffix in _PICKLES)
    advice = f" {_not_safetensors(pickles[0], 'it is another kind')}" if pickles else ""
    raise InputError(f"{folder} is not a run, and has neither {SINGLE_FILE} nor {INDEX}.{advice}")


def _places_in(index: Path) -> dict[str, Path]:
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        if places := {
            n: index.with_name(f) for n, f in read_json_object(index)["weight_map"].items()
        }:
            return places
    raise InputError(f"{index} is not an index of safetensors files beside it.")


def _forms_in(file: Path) -> dict[str, Tensor]:
    file.open("rb").close()  # The library says of any file that it cannot open that it is missing.
    try:
        with safe_open(file, "pt") as content:
            # Mapped, so no value is read.
            return {name: content.get_tensor(name).to("meta") for name in content.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(_not_safetensors(file, error)) from None


def _not_safetensors(file: Path, error: object) -> str:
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
