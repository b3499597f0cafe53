"""The model's weights and buffers, into a snapshot and out of a checkpoint."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from oarlock import compat, secrets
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

_BUFFER = "buffer/"


def canonical_names(named: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """For each name, the first under which the same tensor appears."""
    firsts: dict[int, str] = {}
    return {n: firsts.setdefault(id(v), n) if isinstance(v, Tensor) else n for n, v in named}


def _describe_lora(module: nn.Module, base: str | None) -> dict[str, Any] | None:
    """What an export needs to know."""
    layers = {
        f"{path}.weight".lstrip("."): asdict(adapter)
        for path, layer in module.named_modules(remove_duplicate=False)
        if (adapter := adapter_of(layer))
    }
    is_trained = {n: p.requires_grad for n, p in module.named_parameters(remove_duplicate=False)}
    rows = {"rows": trained_rows(module)} if trained_rows(module) else {}
    return {"base": base, "layers": layers, "is_trained": is_trained, **rows} if layers else None


def _fingerprint(module: nn.Module) -> str | None:
    found = getattr(module, "fingerprint", None)
    return found if isinstance(found, str) else None


def check_same_model(module: nn.Module, checkpoint: Checkpoint, settings: Settings) -> None:
    """A model that its constructor reads from elsewhere may change while its settings do not."""
    now = _fingerprint(module)
    before = checkpoint.metadata["model_fingerprint"] or now
    if now and now != before and not is_accepted("model", settings.resume.accept):
        raise InputError(
            f"The model is not the one that {checkpoint.location} was trained as: what it is built "
            "from, such as a config.json, has changed. To go on anyway, add resume.accept=model."
        )


class ModelState:
    def __init__(self, module: nn.Module, base: str | None) -> None:
        """`base` is where the starting weights come from."""
        self._module = module
        self.names = canonical_names(module.state_dict(keep_vars=True).items())
        self._lora = _describe_lora(module, base and secrets.with_references(base))
        library = TransformersFormat.of(module)
        self._library = library and library.describe()
        self.structure = secrets.redact(describe_structure(module))
        self.row_ids = row_ids.row_ids_of(module)
        try:
            self._notes = json.loads(json.dumps(getattr(module, "checkpoint_notes", None)))
        except TypeError as error:
            raise InputError(f"model: checkpoint_notes should be plain data. {error}.") from None

    def record_initial_buffers(self) -> None:
        self._as_built = {n: BufferVersion(b) for n, b in self._unlisted_buffers().items()}

    def _unlisted_buffers(self) -> dict[str, Tensor]:
        return {n: b for n, b in self._module.named_buffers() if n not in self.names}

    def state_dict(self) -> dict[str, Any]:
        """This rank's, with a tied weight once."""
        state = self._module.state_dict(keep_vars=True)
        return {self.names.get(name, name): value for name, value in state.items()}

    def load_state_dict(self, entries: Mapping[str, Any]) -> None:
        """Extra state, and tensors that a hook made, are not loaded by being written to."""
        held = {id(tensor) for tensor in (*self._module.parameters(), *self._module.buffers())}
        if others := {name: value for name, value in entries.items() if id(value) not in held}:
            self._module.load_state_dict(others, strict=False)

    def add_to_snapshot(self, snapshot: Snapshot, leave_out: Collection[str] = ()) -> None:
        snapshot.metadata["names"] = dict(self.names)
        snapshot.metadata["model_fingerprint"] = _fingerprint(self._module)
        snapshot.metadata["structure"] = self.structure
        snapshot.metadata["portable"] = has_own_file_format(self._module)
        if self._library:
            snapshot.metadata["library"] = self._library
        snapshot.metadata["lora"] = self._lora
        snapshot.metadata["notes"] = self._notes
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
        # Those that are not persistent are saved only if the run has changed them.
        for name, buffer in self._unlisted_buffers().items():
            if name not in self._as_built or not self._as_built[name].matches(buffer):
                snapshot.add_tensor(_BUFFER + name, buffer)

    def find_mismatches(self, checkpoint: Checkpoint) -> list[str]:
        """Why the checkpoint is not one of this model."""
        saved = checkpoint.metadata["names"]
        found = [f"{name} is new" for name in self.names if name not in saved]
        found += [f"{name} is gone" for name in saved if name not in self.names]
        found += [f"{n} is tied differently" for n, f in self.names.items() if saved.get(n, f) != f]
        for name, value in self.state_dict().items():
            stored = checkpoint.tensors.get(MODEL_PREFIX + name)
            if stored and isinstance(value, nn.Parameter) and stored.shape != value.shape:
                found.append(f"{name} was {list(stored.shape)}, and is {list(value.shape)}")
        return found or row_ids.differences(self.row_ids, checkpoint)

    @torch.no_grad()
    def restore(
        self,
        checkpoint: Checkpoint,
        rank: int | None,
        device: torch.device,
        kind: WeightsKind | None = None,
    ) -> None:
        entries = self.state_dict()
        for name, value in entries.items():
            key = checkpoint.key_for(weight_key(checkpoint, name, kind), rank)
            if checkpoint.has_tree(key):
                entries[name] = checkpoint.read_tree(MODEL_PREFIX + name, rank, device)
            elif key in checkpoint.tensors:
                if value.shape != checkpoint.tensors[key].shape:  # A buffer that grows with use.
                    value.resize_(checkpoint.tensors[key].shape)
                checkpoint.read_into(key, local_shard(value))
        self.load_state_dict(entries)
        for name, buffer in self._unlisted_buffers().items():
            if (key := checkpoint.key_for(_BUFFER + name, rank)) in checkpoint.tensors:
                buffer.resize_(checkpoint.tensors[key].shape).copy_(checkpoint.read(key))

    def frozen_checksums(self, mesh: Mesh) -> dict[str, int]:
        """The sum of each frozen parameter's bits in fp32, which is the same on every layout."""
        sums: dict[str, dict[Any, int]] = {}
        for name, value in self.state_dict().items():
            if isinstance(value, nn.Parameter) and not value.requires_grad:
                bits = compat.local_tensor(value).detach().float().view(torch.int32)
                offsets = tuple(piece.offsets for piece in local_shard(value).pieces)
                sums[name] = {offsets: int(bits.sum(dtype=torch.int64))}
        for theirs in mesh.all_gather_object(dict(sums)):
            for name, pieces in theirs.items():
                sums[name] = sums.get(name, {}) | pieces
        return {name: sum(pieces.values()) % 2**52 for name, pieces in sums.items()}


def check_left_out(checkpoint: Checkpoint, checksums: Mapping[str, int]) -> None:
    """A checkpoint of only the trainable parameters needs the others as they were."""
    left_out = checkpoint.metadata["left_out"]
    if changed := [n for n, saved in left_out["checksums"].items() if checksums.get(n) != saved]:
        raise InputError(
            f"{checkpoint.location} holds only the trainable parameters. The others came from "
            f"{left_out['source']}, and these now differ or are not frozen: {join_names(changed)}."
        )
