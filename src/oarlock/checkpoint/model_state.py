"""Puts a model's weights and buffers into a snapshot, and restores them from a checkpoint.

The keys are those of the plain model's own `state_dict`, with no rank, stage or wrapper in them.
That is why a checkpoint can be restored on any layout.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat, secrets
from oarlock.checkpoint.metadata import LoraMetadata, ModelMetadata
from oarlock.checkpoint.model_structure import describe_structure
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.settings_changes import is_accepted
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.checkpoint.weights import row_ids
from oarlock.checkpoint.weights.model_files import has_own_file_format
from oarlock.checkpoint.weights.sources import MODEL_PREFIX, weight_key
from oarlock.checkpoint.weights.transformers_format import TransformersFormat
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import local_shard
from oarlock.errors import InputError, join_names
from oarlock.nn.lora import adapter_of, trained_rows
from oarlock.parallel.buffers import BufferVersion
from oarlock.settings import Settings
from oarlock.settings.schema import WeightsKind

_BUFFER_PREFIX = "buffer/"


class ModelState:
    """Saves and restores a model. Create it before the model is sharded or cut into stages.

    Args:
        module: The model.
        base: The path or hub name of the starting weights, which an exported LoRA adapter records
            as its base model.

    Attributes:
        names: Each `state_dict` key of the whole model, with the key under which its tensor is
            stored. The two differ for tied weights.
        structure: The class and the plain arguments of each module, by its path.
        row_ids: The ids of the rows of each embedding table that declares them.
    """

    def __init__(self, module: nn.Module, base: str | None) -> None:
        self.module = module
        self.names = canonical_names(module.state_dict(keep_vars=True).items())
        self._lora = _describe_lora(module, base and secrets.with_references(base))
        transformers_format = TransformersFormat.of(module)
        self._library = transformers_format.describe() if transformers_format else None
        self.structure = secrets.redact(describe_structure(module))
        self.row_ids = row_ids.row_ids_of(module)
        self._initial_buffers: dict[str, BufferVersion] = {}
        try:
            self._notes = json.loads(json.dumps(getattr(module, "checkpoint_notes", None)))
        except TypeError as error:
            raise InputError(f"model: checkpoint_notes should be plain data. {error}.") from None

    def record_initial_buffers(self) -> None:
        """Notes the non-persistent buffers as built, so that only changed ones are saved."""
        buffers = self._non_persistent_buffers()
        self._initial_buffers = {name: BufferVersion(buffer) for name, buffer in buffers.items()}

    def _non_persistent_buffers(self) -> dict[str, Tensor]:
        buffers = self.module.named_buffers()
        return {name: buffer for name, buffer in buffers if name not in self.names}

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's live parameters, buffers and extra state, with a tied weight once."""
        state = self.module.state_dict(keep_vars=True)
        return {self.names.get(name, name): value for name, value in state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Finishes a load, after the caller has written saved values into `state_dict()`'s result.

        Parameters and buffers need nothing more, because they were written in place. The other
        entries of `state` are passed to the module's `load_state_dict`. They are extra state
        (`get_extra_state`), and tensors that a `state_dict` hook has made.
        """
        live_ids = {id(tensor) for tensor in (*self.module.parameters(), *self.module.buffers())}
        others = {name: value for name, value in state.items() if id(value) not in live_ids}
        if others:
            self.module.load_state_dict(others, strict=False)

    def metadata(self) -> ModelMetadata:
        """Returns what a checkpoint records about the model, beside its tensors."""
        metadata: ModelMetadata = {
            "names": dict(self.names),
            "model_fingerprint": _own_fingerprint(self.module),
            "structure": self.structure,
            "portable": has_own_file_format(self.module),
            "lora": self._lora,
            "notes": self._notes,
            "row_ids": list(self.row_ids),
        }
        if self._library:
            metadata["library"] = self._library
        return metadata

    def add_to_snapshot(self, snapshot: Snapshot, leave_out: Collection[str] = ()) -> None:
        """Adds this rank's state to a snapshot, except for the names in `leave_out`."""
        row_ids.add_to_snapshot(self.row_ids, snapshot)
        for name, value in self.state_dict().items():
            if name in leave_out:
                continue
            if isinstance(value, nn.Parameter):
                snapshot.shared[MODEL_PREFIX + name] = local_shard(value)
            elif isinstance(value, Tensor):
                snapshot.add_tensor(MODEL_PREFIX + name, value)
            else:
                snapshot.add_tree(MODEL_PREFIX + name, value)
        for name, buffer in self._non_persistent_buffers().items():
            initial = self._initial_buffers.get(name)
            if initial is None or not initial.matches(buffer):
                snapshot.add_tensor(_BUFFER_PREFIX + name, buffer)

    def find_mismatches(self, checkpoint: Checkpoint) -> list[str]:
        """Returns each way in which the checkpoint's names, ties, shapes or row ids do not fit."""
        saved_names = checkpoint.metadata["names"]
        mismatches = [f"{name} is new" for name in self.names if name not in saved_names]
        mismatches += [f"{name} is gone" for name in saved_names if name not in self.names]
        for name, stored_as in self.names.items():
            if saved_names.get(name, stored_as) != stored_as:
                mismatches.append(f"{name} is tied differently")
        for name, value in self.state_dict().items():
            stored = checkpoint.tensors.get(MODEL_PREFIX + name)
            if stored and isinstance(value, nn.Parameter) and stored.shape != value.shape:
                mismatches.append(f"{name} was {list(stored.shape)}, and is {list(value.shape)}")
        return mismatches or row_ids.find_mismatches(self.row_ids, checkpoint)

    @torch.no_grad()
    def restore(
        self,
        checkpoint: Checkpoint,
        rank: int | None,
        device: torch.device,
        kind: WeightsKind | None = None,
    ) -> None:
        """Reads this rank's shards from a checkpoint, in place.

        Args:
            checkpoint: The checkpoint.
            rank: The rank whose buffers to read, if the ranks saved different ones. None means the
                lowest rank that saved the buffer.
            device: Where the tensors inside extra state go.
            kind: `ema` to read the averaged weights in place of the trained ones.
        """
        state = self.state_dict()
        for name, value in state.items():
            key = checkpoint.key_for(weight_key(checkpoint, name, kind), rank)
            if checkpoint.has_tree(key):
                state[name] = checkpoint.read_tree(MODEL_PREFIX + name, rank, device)
            elif key in checkpoint.tensors:
                if value.shape != checkpoint.tensors[key].shape:  # A buffer may grow with use.
                    value.resize_(checkpoint.tensors[key].shape)
                checkpoint.read_into(key, local_shard(value))
        self.load_state_dict(state)
        for name, buffer in self._non_persistent_buffers().items():
            key = checkpoint.key_for(_BUFFER_PREFIX + name, rank)
            if key in checkpoint.tensors:
                buffer.resize_(checkpoint.tensors[key].shape).copy_(checkpoint.read(key))

    def frozen_checksums(self, mesh: Mesh) -> dict[str, int]:
        """Returns a checksum of each frozen parameter. All ranks call this together.

        It is the sum of the elements' bit patterns in fp32, which is the same on every layout.
        """
        # Keying each shard's sum on its offsets makes replicas of a shard count once.
        shard_sums: dict[str, dict[tuple[tuple[int, ...], ...], int]] = {}
        for name, value in self.state_dict().items():
            if isinstance(value, nn.Parameter) and not value.requires_grad:
                bits = compat.local_tensor(value).detach().float().view(torch.int32)
                offsets = tuple(piece.offsets for piece in local_shard(value).pieces)
                shard_sums[name] = {offsets: int(bits.sum(dtype=torch.int64))}
        for rank_sums in mesh.all_gather_object(dict(shard_sums)):
            for name, sums in rank_sums.items():
                shard_sums[name] = shard_sums.get(name, {}) | sums
        return {name: sum(sums.values()) % 2**52 for name, sums in shard_sums.items()}


def canonical_names(named_values: Iterable[tuple[str, object]]) -> dict[str, str]:
    """Maps each name to the first name under which the same tensor appears."""
    first_names: dict[int, str] = {}
    return {
        name: first_names.setdefault(id(value), name) if isinstance(value, Tensor) else name
        for name, value in named_values
    }


def check_same_model(module: nn.Module, checkpoint: Checkpoint, settings: Settings) -> None:
    """Refuses a model whose `fingerprint` attribute is not the one in the checkpoint.

    A model that its constructor reads from files may change although its settings do not.
    """
    current = _own_fingerprint(module)
    saved = checkpoint.metadata["model_fingerprint"]
    has_changed = current and saved and current != saved
    if has_changed and not is_accepted("model", settings.resume.accept):
        raise InputError(
            f"The model is not the one that {checkpoint.location} was trained as: what it is built "
            "from, such as a config.json, has changed. To go on anyway, add resume.accept=model."
        )


def check_left_out_weights(checkpoint: Checkpoint, checksums: Mapping[str, int]) -> None:
    """Raises if the model's frozen weights are not those that the checkpoint was trained with.

    Under `checkpoint.only_trainable`, a checkpoint holds only a checksum of each frozen weight.
    `checksums` is the result of `ModelState.frozen_checksums` for the present model.
    """
    left_out = checkpoint.metadata["left_out"]
    assert left_out is not None
    saved_checksums = left_out["checksums"]
    changed = [name for name, saved in saved_checksums.items() if checksums.get(name) != saved]
    if changed:
        raise InputError(
            f"{checkpoint.location} holds only the trainable parameters. The others came from "
            f"{left_out['source']}, and these now differ or are not frozen: {join_names(changed)}."
        )


def _own_fingerprint(module: nn.Module) -> str | None:
    fingerprint = getattr(module, "fingerprint", None)
    return fingerprint if isinstance(fingerprint, str) else None


def _describe_lora(module: nn.Module, base: str | None) -> LoraMetadata | None:
    """Returns what an export needs to know about the adapters, or None if there are none."""
    layers = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        if adapter := adapter_of(layer):
            layers[f"{path}.weight".lstrip(".")] = asdict(adapter)
    if not layers:
        return None
    parameters = module.named_parameters(remove_duplicate=False)
    is_trained = {name: parameter.requires_grad for name, parameter in parameters}
    metadata: LoraMetadata = {"base": base, "layers": layers, "is_trained": is_trained}
    if rows := trained_rows(module):
        metadata["rows"] = rows
    return metadata
