"""`init_from`: starting weights from a safetensors file, an export, a run or the hub."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from oarlock.checkpoint import optimizer_state
from oarlock.checkpoint.model_state import ModelState, canonical_names
from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.saved_run import SavedRun
from oarlock.checkpoint.weights import row_ids
from oarlock.checkpoint.weights.adapters import MergedWeights, is_adapter_weight
from oarlock.checkpoint.weights.hub import model_folder
from oarlock.checkpoint.weights.lazy import LazyWeights, lazy_tensors, rows_of, with_more_rows
from oarlock.checkpoint.weights.model_files import import_weights
from oarlock.checkpoint.weights.sources import (
    CheckpointWeights,
    SafetensorsWeights,
    WeightSource,
    choose_weights_kind,
)
from oarlock.checkpoint.weights.weight_map import MappedWeights
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import local_shard
from oarlock.errors import InputError, join_names, suggest
from oarlock.optim.optimizer import Optimizer
from oarlock.settings import Settings, patterns, schema, to_data
from oarlock.settings.paths import is_hub_name

log = logging.getLogger(__name__)


class WarmStart:
    def __init__(self, settings: Settings) -> None:
        assert settings.init_from is not None
        self._settings = settings
        self._given = settings.init_from
        self._checkpoint: Checkpoint | None = None
        self._is_converted = False
        self._folder: Path | None = None
        with self._named():
            self._weights = self._open(self._given)
            if settings.weight_map:
                self._weights = MappedWeights(self._weights, settings.weight_map, to_model=True)

    @classmethod
    def of(cls, settings: Settings, mesh: Mesh) -> "WarmStart | None":
        """All ranks call this together. On each host, one downloads for the others."""
        made: list[WarmStart] = []
        if settings.init_from is not None:
            mesh.run_local_main_first(lambda: made.append(cls(settings)))
        return made[0] if made else None

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        try:
            with self._checkpoint or contextlib.nullcontext():
                yield
        except InputError as error:
            raise InputError(f"init_from: {error}") from None

    def _open(self, given: schema.InitFromConfig) -> WeightSource:
        if not SavedRun.is_at(given.path):
            path = Path(given.path)
            is_name = is_hub_name(given.path, Path.cwd())
            if not is_name and not path.exists():
                raise InputError(
                    f"there is no file or folder {given.path}. A hub name has the form owner/name."
                )
            if given.optimizer or given.weights or given.step is not None:
                raise InputError(
                    f"'optimizer', 'step' and 'weights' need a run, and {given.path} is none."
                )
            if is_name or path.is_dir():
                path = self._folder = model_folder(given.path, weights=True)
            return SafetensorsWeights(path)
        self._checkpoint = checkpoint = SavedRun(given.path).open(given.step)
        if checkpoint.metadata["left_out"]:
            raise InputError(
                f"{checkpoint.location} holds only the trainable parameters. "
                "Start from an export of it, which has them all."
            )
        theirs = checkpoint.metadata["optimizer"]
        ours = self._settings.optimizer.name
        if given.optimizer and self._settings.weight_map:
            raise InputError("the optimizer's state cannot go through a weight_map.")
        if given.optimizer and theirs.lower() != ours.lower():
            raise InputError(f"{given.path} has the state of {theirs}, which {ours} cannot use.")
        # The optimizer's state belongs with the weights that it was updating.
        kind = given.weights or ("trained" if given.optimizer else None)
        weights = CheckpointWeights(checkpoint, choose_weights_kind(checkpoint, kind))
        lora = checkpoint.metadata["lora"]
        # Adapters go on as they are only under the same settings.
        is_same = checkpoint.metadata["settings"].get("lora") == to_data(self._settings.lora)
        return MergedWeights(weights, lora["layers"]) if lora and not is_same else weights

    def convert(self, module: nn.Module) -> None:
        """Brings the weights to the model's names and sizes, once, while the model is whole."""
        if self._is_converted:
            return
        self._is_converted = True
        own = module.state_dict(keep_vars=True)
        with self._named():
            if self._checkpoint is None and not self._settings.weight_map:
                self._weights = import_weights(
                    module, own, self._weights, self._folder, self._given.path
                )
            if grown := {id(own[name]) for name in getattr(module, "grown_weights", ())}:
                tensors = lazy_tensors(self._weights)
                for name in tensors.keys() & own.keys():
                    if id(own[name]) in grown and len(tensors[name]) < len(own[name]):
                        tensors[name] = with_more_rows(tensors[name], len(own[name]))
                self._weights = LazyWeights(tensors)

    def rows_to_train(self, module: nn.Module) -> dict[str, list[int]]:
        """Asks the model, which may look at rows of its starting weights."""
        if not hasattr(module, "rows_to_train"):
            return {}
        tensors = lazy_tensors(self._weights)
        firsts = canonical_names(module.state_dict(keep_vars=True).items())

        def read(name: str, rows: Sequence[int]) -> Tensor:
            stored = next((t for n, t in tensors.items() if firsts.get(n) == name), None)
            if stored is None or max(rows) >= len(stored):
                return torch.empty(0, device="cpu")  # `match` will say what is wrong.
            return torch.cat([rows_of(stored, range(row, row + 1)) for row in rows])

        with self._named():
            return cast(Any, module).rows_to_train(read)

    def match(self, module: nn.Module, state: ModelState) -> dict[str, list[str]]:
        """For each of the model's tensors that the source has, the names that it has there."""
        given = self._given
        self.convert(module)
        forms = self._weights.meta_tensors
        sources: dict[str, list[str]] = {}
        wanted = patterns.select(given.only or ["**"], state.names, "init_from.only", below=True)
        for name in wanted:
            first = state.names[name]
            if name in forms:
                sources.setdefault(first, []).append(name)
        entries = state.state_dict()
        shapes = {n: v.shape for n, v in entries.items() if isinstance(v, Tensor)}
        misshapen = [n for n in shapes if n in sources and forms[sources[n][0]].shape != shapes[n]]
        may_miss = {
            f for n, f in state.names.items() if is_adapter_weight(n) or _allowed(n, given.missing)
        }
        may_miss |= shapes.keys() - {state.names[name] for name in wanted}
        problems = [
            f"{n} is {list(forms[sources[n][0]].shape)} there and {list(shapes[n])} here. "
            "To leave it as constructed, add it to init_from.missing."
            for n in misshapen
            if n not in may_miss
        ][:5]
        missing = [name for name in shapes if name not in sources and name not in may_miss]
        extra = [n for n in forms if n not in state.names and not _allowed(n, given.unexpected)]
        extra = [] if given.only else extra
        taken = [name for name in shapes if name in sources and name not in misshapen]
        if whole := [n for n in taken if _is_quantised(forms[sources[n][0]], entries[n])]:
            problems.append(
                f"It has whole numbers in {join_names(whole)}. If it is quantised, start from its "
                "weights in floating point."
            )
        if missing:
            problems.append(f"It lacks {join_names(missing)}. Allow that with init_from.missing.")
        if extra:
            problems.append(
                f"The model has no {join_names(extra)}. Allow that with init_from.unexpected."
            )
        if missing and extra and (hint := suggest(missing[0], extra)).startswith("Did"):
            problems.append(f"A weight_map can rename them. For '{missing[0]}': {hint}")
        if self._checkpoint and not self._settings.weight_map:
            ids = {name: found for name, found in state.row_ids.items() if name in taken}
            with self._named():
                moved = row_ids.differences(ids, self._checkpoint)
            problems += [f"There, {found}. Leave it out with init_from.only." for found in moved]
        if problems:
            lines = "".join(f"\n  {problem}" for problem in problems)
            raise InputError(f"init_from: {given.path} does not fit the model.{lines}")
        self._sources = {name: sources[name] for name in taken}
        return self._sources

    @torch.no_grad()
    def load_weights(self, state: ModelState) -> None:
        entries = state.state_dict()
        with self._named():
            for name, (first, *others) in self._sources.items():
                self._weights.read_into(first, part := local_shard(entries[name]))
                for other in others:
                    before = part.local.clone()
                    self._weights.read_into(other, part)
                    if not torch.equal(before, part.local):
                        raise InputError(
                            f"the model ties {first} and {other}, but they differ there."
                        )
        state.load_state_dict({name: entries[name] for name in self._sources})
        del self._weights  # A model that read the files itself may have them all in memory.
        where = self._checkpoint.location if self._checkpoint else self._given.path
        kept = [n for n in entries if n not in self._sources and not is_adapter_weight(n)]
        log.info("Weights from %s%s", where, f", but for {join_names(kept)}" if kept else "")

    def load_optimizer(self, optimizer: Optimizer) -> None:
        if self._given.optimizer and self._checkpoint:
            with self._named():
                state = optimizer_state.read_optimizer_state(
                    optimizer, self._checkpoint, self._sources
                )
                optimizer.load_state_dict(state)
                optimizer_state.restore_table_state(optimizer, self._checkpoint, self._sources)


def _is_quantised(stored: Tensor, own: Tensor) -> bool:
    """Buffers are exempt, because files hold masks in all sorts of types."""
    is_whole = not (stored.is_floating_point() or stored.is_complex())
    return is_whole and isinstance(own, nn.Parameter) and own.is_floating_point()


def _allowed(name: str, allowed: list[str]) -> bool:
    return any(patterns.matches(pattern, name, below=True) for pattern in allowed)
