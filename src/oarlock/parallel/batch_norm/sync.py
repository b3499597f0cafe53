"""Decides which samples each call of batch norm takes its statistics from.

By default those are the whole batch's. Ranks that each make one pass exchange their statistics. A
rank's second pass cannot contribute to its first, so several passes are refused. With
`batch_norm.group`, each run of that many samples has its own statistics, and stays in one pass.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat.interception import prime_function_tables
from oarlock.distributed.collectives import GroupInfo
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError, LayoutMismatch
from oarlock.parallel.batch_norm import calls, kernels, per_pass
from oarlock.parallel.batch_norm.calls import NormCall
from oarlock.patching import Patches, patch
from oarlock.random.context import Mode
from oarlock.random.keys import RngScope
from oarlock.settings import Settings


class RunData(Protocol):
    """What batch norm has to know of the run's data."""

    batch_split: Any
    """The current `data.batch_split.BatchSplit`, which this package may not import."""

    def fitting_norm_group(self) -> int:
        """Returns a value for `batch_norm.group` that the layout can take."""


class _Pass(NamedTuple):
    """How batch norm is computed in the pass that is running.

    Attributes:
        spans_ranks: Whether the statistics include the samples of the other data ranks.
        is_refused: Whether samples that the statistics need are out of reach.
        is_training: Whether the pass is part of a training step.
        is_dummy: Whether the pass has no real samples.
    """

    spans_ranks: bool = False
    is_refused: bool = False
    is_training: bool = True
    is_dummy: bool = False


class BatchNormSync:
    """Keeps batch norm, in a model and in its task, consistent over ranks and passes.

    It is constructed while the model is still whole, and does nothing until `attach` is called.

    Attributes:
        layers: The batch norm layers of the model and the task, by path.
        is_layout_independent: Whether batch norm gives the same result on every layout.
        uses_whole_batch: Whether, to that end, it takes its statistics from the whole batch.
        is_synchronised: Whether, otherwise, the statistics span one pass of each rank. That is so
            with `sync_batch_norm`, or if the model has an `nn.SyncBatchNorm`.
        was_called: Whether an intercepted call has taken statistics over samples.
    """

    # `attach` sets these.
    _scope: RngScope
    _data: RunData

    def __init__(self, model: nn.Module, mesh: Mesh, settings: Settings) -> None:
        self._model = model
        self._mesh = mesh
        self._settings = settings
        group = settings.batch_norm.group
        is_whole = group == settings.batch.size and not settings.batch.varies
        self._group_size = None if is_whole else group
        self.is_layout_independent = settings.layout_independent or group is not None
        self.uses_whole_batch = self.is_layout_independent and self._group_size is None
        self.was_called = False
        self.layers: dict[str, compat.BatchNorm] = {}
        # The path and a number of each module, by its `id`.
        self._modules: dict[int, tuple[str, int]] = {}
        self._add_modules(model, "")
        has_sync_layer = any(isinstance(m, nn.SyncBatchNorm) for m in self.layers.values())
        self.is_synchronised = not self.is_layout_independent and (
            settings.sync_batch_norm or has_sync_layer
        )
        self._sync_layer_patches = calls.adapt_sync_layers(self.layers.values())
        self._averaging_group: dist.ProcessGroup | None = None
        self._per_pass_functions = {False: F.batch_norm, True: F.batch_norm}
        self._data_axes: kernels.Axes = ()
        self._pass = _Pass()
        self._is_trial = False
        self._refused_in_trial = ""
        self._runs_in_validation = False
        self._is_group_unconfirmed = False
        # The shapes, for one sample, of the inputs that `_spans_samples` has found not to.
        self._folded_shapes: set[tuple[int, ...]] = set()

    def _add_modules(self, root: nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            if id(module) not in self._modules:
                self._modules[id(module)] = (path or "the model", len(self._modules) + 1)
                if isinstance(module, compat.BatchNorm):
                    self.layers[path] = module

    def attach(self, scope: RngScope, task_modules: Sequence[nn.Module], data: RunData) -> None:
        """Prepares for the passes of the run's main model. All ranks call this together."""
        self._scope = scope
        self._data = data
        mesh = self._mesh
        layout = mesh.layout
        if not self._settings.layout_independent and self.layers and layout.data_ranks > 1:
            group, info = mesh.new_group_with_info("replicate", "shard")
            if self.is_synchronised:
                handler = functools.partial(per_pass.synchronised, info)
                self._per_pass_functions[True] = calls.functional_form(handler)
            elif not self.uses_whole_batch:
                self._averaging_group = group
        if self.is_layout_independent:
            for module in task_modules:
                self._add_modules(module, "task")
            self._sync_layer_patches = calls.adapt_sync_layers(self.layers.values())
            self._connect_ranks()
            has_group = self._settings.batch_norm.group is not None
            self._is_group_unconfirmed = has_group and not self.layers
            self._runs_in_validation = any(m.running_mean is None for m in self.layers.values())

    def _connect_ranks(self) -> None:
        """Finds the process groups over which a call's rows may be spread."""
        mesh = self._mesh
        layout = mesh.layout
        if layout.data_ranks == 1 or not self.uses_whole_batch:
            return
        if not self.layers and layout.data_ranks == mesh.size:
            # Such a model most likely has no batch norm at all, and groups cost memory.
            world = dist.group.WORLD
            assert world is not None
            self._data_axes = (GroupInfo(world.size(), world.rank(), world.group_name),)
        else:
            self._data_axes = (mesh.new_group_with_info("replicate", "shard")[1],)

    @functools.cached_property
    def _patches(self) -> Patches:
        return Patches([*calls.intercepting_patches(self._normalise), *self._sync_layer_patches])

    def active(
        self, across_ranks: bool, mode: Mode = "train", is_dummy: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Returns the context of a pass, forward and backward.

        Args:
            across_ranks: Whether the other data ranks run the same code on their part of the
                batch. It is false for a task that is given gathered rows, even inside the context
                of a pass for which it was true.
            mode: What the pass is for.
            is_dummy: Whether the pass's samples only stand in for those that this rank lacks.
        """
        if not self.is_layout_independent:
            if not self.is_synchronised:
                return contextlib.nullcontext()
            return self._synchronise_pass(across_ranks and mode == "train")
        split = self._data.batch_split
        has_work = split.is_cut or self._group_size or self._is_group_unconfirmed
        if not (has_work or self._sync_layer_patches):
            return contextlib.nullcontext()
        if mode == "predict":
            return self._intercept(_Pass(is_training=False))
        if across_ranks:
            is_refused = self.uses_whole_batch and split.accumulates
        else:
            # Each rank is given whole groups of coupled samples.
            is_refused = split.ranks > 1 and split.group % (self._group_size or split.size) > 0
        return self._intercept(_Pass(across_ranks, is_refused, mode == "train", is_dummy))

    @contextlib.contextmanager
    def _synchronise_pass(self, across_ranks: bool) -> Iterator[None]:
        function = self._per_pass_functions[across_ranks]
        with patch(F, batch_norm=function), Patches(self._sync_layer_patches):
            yield

    @contextlib.contextmanager
    def _intercept(self, current: _Pass) -> Iterator[None]:
        prime_function_tables()
        outer = self._pass
        self._pass = current
        try:
            with self._patches:
                yield
        finally:
            self._pass = outer

    def watch_calls(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which `was_called` is kept even for one process with one pass."""
        prime_function_tables()
        return self._patches if self.is_layout_independent else contextlib.nullcontext()

    @contextlib.contextmanager
    def fixed_statistics(self) -> Iterator[None]:
        """Keeps batch norm from mixing samples, for trial steps that cut the batch in other ways.

        If `uses_whole_batch`, `kernels.without_mixing` stands in for each call. It needs no other
        rank, refuses nothing and leaves the layers' buffers as they were.
        """
        if not self.uses_whole_batch:
            yield
            return
        all_counters = (layer.num_batches_tracked for layer in self.layers.values())
        counters = [(counter, counter.clone()) for counter in all_counters if counter is not None]
        prime_function_tables()
        was_trial = self._is_trial
        self._is_trial = True
        try:
            with self._patches:
                yield
        finally:
            self._is_trial = was_trial
            for counter, value in counters:
                counter.copy_(value)

    @property
    def needs_every_rank(self) -> bool:
        """Whether a rank with no samples must still run each validation pass, and its task."""
        if not self._data_axes or self._data.batch_split.accumulates:
            return False
        # A pipeline's stages have to agree, although each sees only its own calls.
        return self._runs_in_validation or self._mesh.layout.pipeline > 1

    def check_layers(self) -> None:
        """Refuses a pipeline's layers that will need the whole batch.

        Without a pipeline, all ranks find that out together in their first pass. That spares a
        layer which is never called, or which `forward` itself puts in eval mode.
        """
        split = self._data.batch_split
        if self.uses_whole_batch and split.passes > 1 and self._mesh.layout.pipeline > 1:
            for path, layer in self.layers.items():
                is_gathered = split.splits_groups and path.partition(".")[0] == "task"
                if (layer.training or layer.running_mean is None) and not is_gathered:
                    self._refuse(path)

    def check_trial(self) -> None:
        """Refuses a call that trial passes have made, and that real passes could not serve.

        All ranks call this together.
        """
        for path in filter(None, self._mesh.all_gather_object(self._refused_in_trial)):
            self._refuse(path)

    def check_group_is_used(self) -> None:
        """Refuses `batch_norm.group` if there is no layer, and a step's passes have made no call.

        All ranks call this together.
        """
        if not self._is_group_unconfirmed:
            return
        if not any(self._mesh.all_gather_object(self.was_called)):
            raise InputError(
                "batch_norm.group has no effect, because neither the model nor the task has batch "
                "norm. Remove it."
            )
        self._is_group_unconfirmed = False

    def finish_step(self) -> None:
        """Averages the running statistics, if each rank has normalised by its own samples."""
        if self._averaging_group is not None:
            per_pass.average_running_statistics(self._model, self._averaging_group)

    def _normalise(self, call: NormCall) -> Tensor:
        """Computes an intercepted call."""
        frame = self._scope.frame
        samples = 1 if frame is None else frame.sample_keys.shape[0]
        if not self._spans_samples(call, samples):
            return kernels.locally(call)
        current = self._pass
        self.was_called = True
        if call.running_mean is None or not current.is_training:
            self._runs_in_validation = True
        if self._is_trial:
            if current.is_refused and not self._refused_in_trial:
                self._refused_in_trial = self._caller()[0]
            return kernels.without_mixing(call)
        if current.is_refused:
            self._refuse()
        if self._group_size is not None:
            return self._normalise_groups(call, samples, self._group_size)
        axes = self._data_axes if current.spans_ranks else ()
        return kernels.across_ranks(call, axes, self._tag(axes), current.is_dummy)

    def _spans_samples(self, call: NormCall, samples: int) -> bool:
        """Returns whether a call's statistics are taken over samples.

        Some models standardise a weight, or each sample by itself, by calling `F.batch_norm` on a
        view whose first dimension is 1. That is the same on every layout. In a pass of one sample
        the shape does not give it away, so this goes by earlier passes and by the other arguments.
        """
        x = call.input
        if x.ndim < 3 or x.shape[0] != 1:
            return True
        has_state = call.running_mean is not None
        if isinstance(call.weight, nn.Parameter) or (has_state and call.weight is None):
            return True
        if not has_state and call.momentum == 0:
            return False
        shape = (x.shape[1] // samples, *x.shape[2:])
        if samples == 1:
            return shape not in self._folded_shapes
        if not torch.compiler.is_compiling():
            self._folded_shapes |= {shape, tuple(x.shape[1:])}
        return False

    def _normalise_groups(self, call: NormCall, samples: int, group_size: int) -> Tensor:
        """Normalises each group of samples. Outside training, the last group may be short."""
        x = call.input
        groups = samples // group_size
        left_over = samples % group_size
        untracked = NormCall(x, None, None, call.weight, call.bias, call.momentum, call.eps)
        if groups == 0:
            return kernels.across_ranks(untracked, ())
        if samples > group_size and x.shape[0] % samples:
            self._refuse_rows(x.shape[0], samples)
        if not left_over and x.numel() == groups * x.shape[1]:
            self._refuse_single_values()
        if not left_over:
            return kernels.in_groups(call, groups)
        rows = x.shape[0] // samples * groups * group_size
        whole = kernels.in_groups(NormCall(x[:rows], *call[1:]), groups)
        short = kernels.across_ranks(NormCall(x[rows:], *untracked[1:]), ())
        return torch.cat([whole, short])

    def _tag(self, axes: kernels.Axes) -> int:
        """Returns the number of the calling module, by which the ranks check that they agree.

        In compiled code it is 0, because blocks of one class share their code.
        """
        return 0 if not axes or torch.compiler.is_compiling() else self._caller()[1]

    def _caller(self) -> tuple[str, int]:
        """Returns the path and the number of the module that is calling batch norm."""
        caller = calls.find_caller(self._modules)
        return ("task", 0) if caller is None else self._modules[caller]

    @compat.disable_dynamo
    def _refuse(self, path: str | None = None) -> NoReturn:
        path = path or self._caller()[0]
        split = self._data.batch_split
        group = self._data.fitting_norm_group()
        needed = f"each group of {self._group_size}" if self._group_size else "the whole batch"
        caveat = ""
        if group == 1:
            caveat = (
                " That needs several values for each channel in a sample, as a picture has. A "
                "larger batch.micro, or a batch.size with more divisors, allows a larger group."
            )
        raise LayoutMismatch(
            f"Batch norm ({path}) takes its statistics from {needed}, which no pass here can "
            f"reach: {split}. Add 'batch_norm.group: {group}', which takes them from each run of "
            f"that many samples, the same on every layout.{caveat} Or add 'layout_independent: "
            "false', which takes them from each pass.",
            path,
        )

    @compat.disable_dynamo
    def _refuse_rows(self, rows: int, samples: int) -> NoReturn:
        path = self._caller()[0]
        raise LayoutMismatch(
            f"batch_norm.group: batch norm ({path}) is given {rows} rows for {samples} samples, so "
            f"the rows of a group are not known. Add 'batch.micro: {self._group_size}', which "
            "gives each group a pass of its own.",
            path,
        )

    @compat.disable_dynamo
    def _refuse_single_values(self) -> NoReturn:
        raise InputError(
            f"batch_norm.group: a group gives batch norm ({self._caller()[0]}) only one value for "
            "each channel, which has no variance. Use a larger group."
        )
