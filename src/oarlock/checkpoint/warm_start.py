"""Implements `init_from`, which starts a new run from weights that were saved elsewhere.

The source may be a safetensors file, an export, a model on the Hugging Face Hub, or another run.
Unlike a resume, this takes only the weights, and also the optimizer's state if the source is a run
and `init_from.optimizer` is set. A weight whose rows have ids is loaded row by row, so the source
may have had other rows, or the same rows in another order.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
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
from oarlock.checkpoint.weights.lazy import LazyWeights, append_mean_rows, lazy_tensors, read_rows
from oarlock.checkpoint.weights.model_files import import_weights
from oarlock.checkpoint.weights.row_matching import RowMatch, match_rows
from oarlock.checkpoint.weights.sources import (
    CheckpointWeights,
    SafetensorsWeights,
    WeightSource,
    choose_weights_kind,
)
from oarlock.checkpoint.weights.weight_map import MappedWeights
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.shards import local_shard
from oarlock.errors import InputError, closest_name, join_names, suggest
from oarlock.optim.optimizer import Optimizer
from oarlock.settings import Settings, patterns, to_data
from oarlock.settings.paths import is_hub_name

log = logging.getLogger(__name__)

_MAX_WRONG_SHAPES_SHOWN = 5


class WarmStart:
    """The source of a run's starting weights.

    Its methods are called in this order as the run is built:

    1. `of` opens the source, before there is a model.
    2. `convert` and `rows_to_train` take the model while it is still unsharded.
    3. `match` checks that the source fits the model, and says which tensors it will load.
    4. `load_weights` reads each rank's shards of those tensors.
    5. `load_optimizer` reads their optimizer state, if `init_from.optimizer` asks for it.
    """

    def __init__(self, settings: Settings) -> None:
        assert settings.init_from is not None
        self._settings = settings
        self._config = settings.init_from
        self._checkpoint: Checkpoint | None = None  # Set if the source is a run.
        self._model_folder: Path | None = None  # Set if it is an export or a model from the hub.
        self._is_converted = False
        self._source_names: dict[str, list[str]] = {}
        self._row_matches: dict[str, RowMatch] = {}  # Only of the weights whose rows have changed.
        self._row_counts: dict[str, int] = {}
        with self._reading_source():
            is_run = SavedRun.exists_at(self._config.path)
            self._weights = self._open_run() if is_run else self._open_safetensors()
            if settings.weight_map:
                self._weights = MappedWeights(self._weights, settings.weight_map, to_model=True)

    @classmethod
    def of(cls, settings: Settings, mesh: Mesh) -> "WarmStart | None":
        """Opens the source that `init_from` names, or returns None if the settings have none.

        All ranks call this together. One rank on each host goes first, so that it alone downloads.
        """
        if settings.init_from is None:
            return None
        warm_start = None

        def open_source() -> None:
            nonlocal warm_start
            warm_start = cls(settings)

        mesh.run_local_main_first(open_source)
        return warm_start

    @contextlib.contextmanager
    def _reading_source(self) -> Iterator[None]:
        """Names `init_from` in the block's errors, and closes the checkpoint's files afterwards."""
        try:
            with self._checkpoint or contextlib.nullcontext():
                yield
        except InputError as error:
            raise InputError(f"init_from: {error}") from None

    def _open_safetensors(self) -> WeightSource:
        """Opens a file, a folder or a model from the hub, which is downloaded if need be."""
        config = self._config
        path = Path(config.path)
        is_from_hub = is_hub_name(config.path, Path.cwd())
        if not is_from_hub and not path.exists():
            raise InputError(
                f"there is no file or folder {config.path}. A hub name has the form owner/name."
            )
        if config.optimizer or config.weights or config.step is not None:
            raise InputError(
                f"'optimizer', 'step' and 'weights' need a run, and {config.path} is none."
            )
        if is_from_hub or path.is_dir():
            path = model_folder(config.path, weights=True)
            self._model_folder = path
        return SafetensorsWeights(path)

    def _open_run(self) -> WeightSource:
        """Opens a checkpoint of another run, and checks that it has what the settings ask for."""
        config = self._config
        checkpoint = SavedRun(config.path).open(config.step)
        self._checkpoint = checkpoint
        metadata = checkpoint.metadata
        if metadata["left_out"]:
            raise InputError(
                f"{checkpoint.location} holds only the trainable parameters. "
                "Start from an export of it, which has them all."
            )
        kind = config.weights
        if config.optimizer:
            self._check_optimizer_fits(metadata["optimizer"])
            # The optimizer's state belongs with the trained weights, and not with their moving
            # average.
            kind = kind or "trained"
        weights = CheckpointWeights(checkpoint, choose_weights_kind(checkpoint, kind))
        # The source's LoRA adapters are loaded as adapters only if this run has the same `lora`
        # settings. Otherwise they are merged into the weights.
        lora = metadata["lora"]
        if lora and metadata["settings"].get("lora") != to_data(self._settings.lora):
            return MergedWeights(weights, lora["layers"])
        return weights

    def _check_optimizer_fits(self, saved_name: str) -> None:
        if self._settings.weight_map:
            raise InputError("the optimizer's state cannot go through a weight_map.")
        name = self._settings.optimizer.name
        if saved_name.lower() != name.lower():
            raise InputError(
                f"{self._config.path} has the state of {saved_name}, which {name} cannot use."
            )

    def convert(self, module: nn.Module) -> None:
        """Gives the source's weights the model's names and sizes. Only the first call acts.

        The model must not be sharded or cut into stages yet.
        """
        if self._is_converted:
            return
        self._is_converted = True
        state_dict = module.state_dict(keep_vars=True)
        with self._reading_source():
            if self._checkpoint is None and not self._settings.weight_map:
                self._weights = import_weights(
                    module, state_dict, self._weights, self._model_folder, self._config.path
                )
            self._extend_grown_weights(module, state_dict)

    def _extend_grown_weights(self, module: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
        """Appends rows to the source's weights where the model's have grown, as for new tokens.

        The model names those weights in its attribute `grown_weights`. Each new row is the mean of
        the source's rows.
        """
        # Going by identity also finds a tied weight under its other names.
        grown_ids = {id(state_dict[name]) for name in getattr(module, "grown_weights", ())}
        if not grown_ids:
            return
        tensors = lazy_tensors(self._weights)
        for name in tensors.keys() & state_dict.keys():
            weight = state_dict[name]
            if id(weight) in grown_ids and len(tensors[name]) < len(weight):
                tensors[name] = append_mean_rows(tensors[name], len(weight))
        self._weights = LazyWeights(tensors)

    def rows_to_train(self, module: nn.Module) -> dict[str, list[int]]:
        """Returns the rows of frozen weights that the model wants to train beside its adapters.

        The result maps a weight's name to row indices. It comes from the model's optional method
        `rows_to_train`, which is given a function that reads rows of the starting weights.
        """
        if not hasattr(module, "rows_to_train"):
            return {}
        tensors = lazy_tensors(self._weights)
        canonical = canonical_names(module.state_dict(keep_vars=True).items())

        def read_stored_rows(name: str, rows: Sequence[int]) -> Tensor:
            aliases = [alias for alias in tensors if canonical.get(alias) == name]
            if not aliases or max(rows) >= len(tensors[aliases[0]]):
                return torch.empty(0, device="cpu")  # `match` will say what is wrong.
            return torch.cat([read_rows(tensors[aliases[0]], range(row, row + 1)) for row in rows])

        with self._reading_source():
            return cast(Any, module).rows_to_train(read_stored_rows)

    def match(self, module: nn.Module, state: ModelState) -> list[str]:
        """Decides which of the model's tensors to load, and raises if the source does not fit.

        Returns:
            The tensors that will be loaded in full, and so need no initial values. A weight that
            has new rows is not among them.
        """
        self.convert(module)
        stored = self._weights.meta_tensors
        wanted_names = patterns.select(
            self._config.only or ["**"], state.names, "init_from.only", below=True
        )
        source_names: dict[str, list[str]] = {}
        for name in wanted_names:
            if name in stored:
                source_names.setdefault(state.names[name], []).append(name)
        tensors = {
            name: value for name, value in state.state_dict().items() if isinstance(value, Tensor)
        }
        unwanted = tensors.keys() - {state.names[name] for name in wanted_names}
        optional = unwanted | self._names_allowed_to_be_missing(state)

        to_load = {}
        missing = []
        quantized = []
        wrong_shapes = []
        wrong_ids = []
        for name, tensor in tensors.items():
            if name not in source_names:
                if name not in optional:
                    missing.append(name)
                continue
            source = stored[source_names[name][0]]
            # A weight that may have another shape stays as constructed if it has.
            if source.shape == tensor.shape or name not in optional:
                try:
                    self._match_rows(state, name, source, tensor)
                except InputError as error:
                    wrong_ids.append(str(error))
                    continue
            if source.shape == tensor.shape or name in self._row_matches:
                to_load[name] = source_names[name]
                if _looks_quantized(source, tensor):
                    quantized.append(name)
            elif name not in optional:
                wrong_shapes.append(
                    f"{name} is {list(source.shape)} there and {list(tensor.shape)} here. "
                    "To leave it as constructed, add it to init_from.missing."
                )

        problems = wrong_shapes[:_MAX_WRONG_SHAPES_SHOWN]
        if quantized:
            problems.append(
                f"It has whole numbers in {join_names(quantized)}. If it is quantised, start from "
                "its weights in floating point."
            )
        problems += _describe_name_problems(missing, self._unexpected_names(state))
        problems += wrong_ids
        if problems:
            lines = "".join(f"\n  {problem}" for problem in problems)
            raise InputError(f"init_from: {self._config.path} does not fit the model.{lines}")
        self._source_names = to_load
        self._row_counts = {name: len(tensors[name]) for name in state.row_ids if name in tensors}
        growing = {name for name, match in self._row_matches.items() if match.is_new.any()}
        return [name for name in to_load if name not in growing]

    def _names_allowed_to_be_missing(self, state: ModelState) -> set[str]:
        """Returns the model's tensors that the source may lack, or have in another shape."""
        return {
            canonical_name
            for name, canonical_name in state.names.items()
            if is_adapter_weight(name) or _matches_any(name, self._config.missing)
        }

    def _unexpected_names(self, state: ModelState) -> list[str]:
        """Returns the source's tensors that the model lacks, unless the settings allow that."""
        if self._config.only:
            return []
        return [
            name
            for name in self._weights.meta_tensors
            if name not in state.names and not _matches_any(name, self._config.unexpected)
        ]

    def _match_rows(self, state: ModelState, name: str, source: Tensor, tensor: Tensor) -> None:
        """Notes how a weight's rows have changed, if both the model and the source name them."""
        is_same_width = source.shape[1:] == tensor.shape[1:]
        if name not in state.row_ids or not is_same_width or self._settings.weight_map:
            return
        if self._checkpoint is not None:
            if name not in self._checkpoint.metadata["row_ids"]:
                return
            with self._checkpoint:
                saved_ids = row_ids.read_saved_ids(self._checkpoint, name)
        else:
            file = row_ids.parquet_file(self._model_folder or Path(self._config.path).parent, name)
            if not file.is_file():
                return
            saved_ids = row_ids.read_exported_ids(file, len(source))
        match = match_rows(name, state.row_ids[name], len(tensor), saved_ids, tuple(source.shape))
        if match is not None:
            self._row_matches[name] = match

    @torch.no_grad()
    def load_weights(self, state: ModelState) -> None:
        """Reads this rank's shards of the tensors that `match` has chosen into the model."""
        state_dict = state.state_dict()
        with self._reading_source():
            for name in self._source_names:
                self._read_weight(name, state_dict[name])
        state.load_state_dict({name: state_dict[name] for name in self._source_names})
        del self._weights  # The model's `read_files` may have loaded them all into memory.
        location = self._checkpoint.location if self._checkpoint else self._config.path
        not_loaded = [
            name
            for name in state_dict
            if name not in self._source_names and not is_adapter_weight(name)
        ]
        exceptions = f", but for {join_names(not_loaded)}" if not_loaded else ""
        log.info("Weights from %s%s", location, exceptions)
        for name, match in self._row_matches.items():
            log.info("Rows of %s, matched by id: %s", name, match)
        self._report_new_rows(state)

    def _report_new_rows(self, state: ModelState) -> None:
        """Tells the model's optional method `note_new_rows` which rows were not loaded.

        The method gets a boolean for each row of each weight that `row_ids` names.
        """
        if not hasattr(state.module, "note_new_rows"):
            return
        is_new = {}
        for name, rows in self._row_counts.items():
            match = self._row_matches.get(name)
            is_left_out = name not in self._source_names
            is_new[name] = match.is_new if match else torch.full([rows], is_left_out, device="cpu")
        cast(Any, state.module).note_new_rows(is_new)

    def _read_weight(self, name: str, tensor: Tensor) -> None:
        """Fills a tensor, and checks that the source has the same values under all of its names."""
        first_name, *other_names = self._source_names[name]
        shard = local_shard(tensor)
        match = self._row_matches.get(name)

        def read(source_name: str) -> None:
            read_part = functools.partial(self._weights.read_into, source_name)
            if match is None:
                read_part(shard)
            else:
                match.read_into(shard, read_part, self._weights.meta_tensors[source_name].dtype)

        read(first_name)
        for other_name in other_names:
            first_values = shard.local.clone()
            read(other_name)
            if not torch.equal(first_values, shard.local):
                raise InputError(
                    f"the model ties {first_name} and {other_name}, but they differ there."
                )

    def load_optimizer(self, optimizer: Optimizer, update: str) -> None:
        """Loads the optimizer's state for the loaded weights, if `init_from.optimizer` is set."""
        if not self._config.optimizer or self._checkpoint is None:
            return
        arguments = (optimizer, update, self._checkpoint, self._source_names, self._row_matches)
        with self._reading_source():
            optimizer.load_state_dict(optimizer_state.read_optimizer_state(*arguments))
            optimizer_state.restore_table_state(*arguments)


def _describe_name_problems(missing: list[str], unexpected: list[str]) -> list[str]:
    """Returns lines about the tensors that only the model has, and that only the source has."""
    problems = []
    if missing:
        problems.append(f"It lacks {join_names(missing)}. Allow that with init_from.missing.")
    if unexpected:
        problems.append(
            f"The model has no {join_names(unexpected)}. Allow that with init_from.unexpected."
        )
    if missing and closest_name(missing[0], unexpected):
        hint = suggest(missing[0], unexpected)
        problems.append(f"A weight_map can rename them. For '{missing[0]}': {hint}")
    return problems


def _looks_quantized(source: Tensor, tensor: Tensor) -> bool:
    """Returns whether the source has integers where the model has a floating-point parameter.

    Buffers are exempt, because files hold masks in all sorts of dtypes.
    """
    has_integers = not (source.is_floating_point() or source.is_complex())
    return has_integers and isinstance(tensor, nn.Parameter) and tensor.is_floating_point()


def _matches_any(name: str, name_patterns: list[str]) -> bool:
    return any(patterns.matches(pattern, name, below=True) for pattern in name_patterns)
