"""Works out the keys of each random draw in a forward pass, such as those of a dropout mask.

A draw gets one 32-bit key for each sample, which is the sum of three parts:

    key = sample key + site key + (the site's earlier draws in this pass) * stride

The sample key comes from the run's seed and the sample's global position. A site is a module that
may draw, and its key is a hash of the module's path. So no part depends on the rank, on the
micro-batch, or on the draws that other modules make.

The sites are grouped into regions: one for each block, and one for the rest of the model together
with the task. A block gets its keys as tensor arguments, so all blocks can share compiled code, and
recomputing a block repeats its draws.
"""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from oarlock import host_copies
from oarlock.random.activation_sharding import ActivationSharding, ShardingState
from oarlock.random.seeds import derive_key, keys_for

ForwardFn = Callable[..., Any]

_DRAW_STRIDE = 0x2545F491
_SAMPLE_KEYS_PER_WINDOW = 4096
_DROPOUT_MODULES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class KeyRegion:
    """The sites within one block, or within the rest of the model.

    Attributes:
        paths: Each site's module path. Site 0 is the block itself, or the task.
    """

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths
        self._cache: dict[tuple[tuple[int, ...], torch.device], Tensor] = {}

    def site_keys(self, draws: tuple[int, ...], device: torch.device) -> Tensor:
        """Returns each site's key, advanced by the `draws` that the site has made in this pass."""
        if (draws, device) not in self._cache:
            keys = [
                (derive_key(path) + count * _DRAW_STRIDE) % 2**32
                for path, count in zip_longest(self.paths, draws, fillvalue=0)
            ]
            on_host = torch.tensor(keys, device="cpu")
            on_device = on_host.to(device, non_blocking=True)
            self._cache[draws, device] = host_copies.remember(on_device, on_host)
        return self._cache[draws, device]


class KeyFrame:
    """Hands out the keys during one call of a region.

    Attributes:
        sample_keys: The key of each sample in the micro-batch.
        site_keys: The key of each site, as of the start of the call.
        draws: How often each site has drawn during the call.
        site_stack: The sites whose `forward` is running. A draw belongs to the last one.
    """

    def __init__(self, sample_keys: Tensor, site_keys: Tensor, sites: int) -> None:
        self.sample_keys = sample_keys
        self.site_keys = site_keys
        self.draws = [0] * sites
        self.site_stack = [0]

    def next_keys(self, on_host: bool = False) -> Tensor:
        """Returns each sample's key for a new draw by the running module, and counts the draw."""
        sample_keys = host_copies.on_host(self.sample_keys) if on_host else self.sample_keys
        site_keys = host_copies.on_host(self.site_keys) if on_host else self.site_keys
        site = self.site_stack[-1]
        draw_key = site_keys[site] + self.draws[site] * _DRAW_STRIDE
        self.draws[site] += 1
        return (sample_keys + draw_key).int()


class _SampleKeyWindow(NamedTuple):
    """The precomputed keys of the samples at the positions from `start` up to `stop`."""

    start: int
    stop: int
    on_host: Tensor
    on_device: Tensor


class RngScope:
    """Tracks which samples and which module of a model are running, in order to key each draw.

    It registers hooks on the model's modules, which `close` removes.

    Attributes:
        frame: The source of keys for the region that is running, or None outside a pass.
        sharding: Says which part of the activations this rank holds.
        positions: The global positions of the samples in the current pass.
        saw_folded_batch: Whether dropout has met a first dimension with several rows per sample.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: list[str],
        device: torch.device,
        sharding: ActivationSharding,
    ) -> None:
        self.frame: KeyFrame | None = None
        self.sharding = sharding
        self.positions = range(0)
        self.saw_folded_batch = False
        self._device = device
        self._key = 0
        self._windows: dict[int, _SampleKeyWindow] = {}
        # For each block that has run in this pass, how often each of its sites has drawn.
        self._block_draws: dict[str, tuple[int, ...]] = {}
        self._block_regions = {path: KeyRegion([path]) for path in blocks}
        self._outer_region = KeyRegion(["<task>"])
        self._undo = contextlib.ExitStack()

        # A module with several parents has no single path, so it is not a site. Its draws are keyed
        # as draws of the site that calls it.
        shared = _shared_modules(model)
        for path, module in model.named_modules():
            if path not in self._block_regions and module not in shared and _may_draw(module):
                self._add_site(path, module)

    def _add_site(self, path: str, module: nn.Module) -> None:
        region = self._region_of(path)
        vars(module)["_draw_site"] = len(region.paths)
        region.paths.append(path)
        self._undo.callback(vars(module).pop, "_draw_site")
        self._undo.enter_context(module.register_forward_pre_hook(_SiteHook(self, enter=True)))
        self._undo.enter_context(module.register_forward_hook(_SiteHook(self, enter=False)))

    def _region_of(self, path: str) -> KeyRegion:
        if "" in self._block_regions:  # The whole model is one block.
            return self._block_regions[""]
        for block, region in self._block_regions.items():
            if path.startswith(block + "."):
                return region
        return self._outer_region

    def close(self) -> None:
        """Removes the hooks and wrappers, which leaves the model as it was found."""
        self._undo.close()

    @contextlib.contextmanager
    def for_samples(
        self, key: int, positions: range, splits_sequences: bool = False
    ) -> Iterator[None]:
        """Wraps one forward pass over a micro-batch, and provides the keys for its random draws.

        Args:
            key: The key from which the samples' keys are derived. It includes the run's seed.
            positions: The global positions of the samples in the micro-batch.
            splits_sequences: Whether the ranks each hold only a part of each sequence.
        """
        sample_keys = self._sample_keys(key, positions)
        site_keys = self._outer_region.site_keys((), self._device)
        outer_frame = self.frame
        outer_pass = self._block_draws, self._key, self.positions
        outer_splits_sequences = self.sharding.splits_sequences
        self.frame = KeyFrame(sample_keys, site_keys, len(self._outer_region.paths))
        self._block_draws = {}
        self._key = key
        self.positions = positions
        self.sharding.reset(splits_sequences)
        try:
            yield
        finally:
            self.frame = outer_frame
            self.sharding.reset(outer_splits_sequences)
            # Passes nest when a loss that needs all the samples at once, such as a contrastive
            # loss, is computed in the middle of a micro-batch's pass.
            if outer_frame is not None:
                self._block_draws, self._key, self.positions = outer_pass

    def _sample_keys(self, key: int, positions: range) -> Tensor:
        """Returns the keys of the samples at these positions, on the device.

        Many keys are made at once, so that most passes neither call NumPy nor copy to the device.
        """
        window = self._windows.get(key)
        if window is None or positions.start < window.start or positions.stop > window.stop:
            stop = max(positions.stop, positions.start + _SAMPLE_KEYS_PER_WINDOW)
            high_bits = keys_for(key, np.arange(positions.start, stop)) >> np.uint64(32)
            with torch.inference_mode(False):
                on_host = torch.from_numpy(high_bits.astype(np.int64))
                on_device = on_host.to(self._device, non_blocking=True)
            window = _SampleKeyWindow(positions.start, stop, on_host, on_device)
            self._windows[key] = window
        first = positions.start - window.start
        # This is a copy, because compiled code guards on a view's base, and could recompile.
        keys = window.on_device.narrow_copy(0, first, len(positions))
        if not keys.is_cpu:
            host_copies.remember(keys, window.on_host.narrow(0, first, len(positions)))
        return keys

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that rewinds the draws to this point, so that they can be repeated.

        The function does nothing once a pass over other samples has begun.
        """
        this_pass = (self._key, self.positions)
        frame = self.frame
        block_draws = dict(self._block_draws)
        sharding_state = self.sharding.state
        draws = [] if frame is None else frame.draws.copy()
        site_stack = [] if frame is None else frame.site_stack.copy()

        def rewind() -> None:
            if (self._key, self.positions) != this_pass:
                return
            self.sharding.restore(sharding_state)
            self.frame = frame
            self._block_draws = dict(block_draws)
            if frame is not None:
                frame.draws = draws.copy()
                frame.site_stack = site_stack.copy()

        return rewind

    def wrap_block(
        self, path: str, module: nn.Module, wrap: Callable[[ForwardFn], ForwardFn]
    ) -> None:
        """Applies `wrap` to a block's `forward`, in a way that keeps the block's draws the same.

        `wrap` may compile the function that it is given, or recompute it in the backward pass. So
        that function does not read the keys from this object. It takes them as arguments, and
        returns how often each site drew, along with the block's output.
        """
        region = self._block_regions[path]
        forward = module.forward
        sites = len(region.paths)

        def run(
            sample_keys: Tensor,
            site_keys: Tensor,
            sharding_state: ShardingState,
            args: tuple[Any, ...],
            kwargs: dict[str, Any],
        ) -> tuple[Any, tuple[int, ...]]:
            self.sharding.restore(sharding_state)
            frame = KeyFrame(sample_keys, site_keys, sites)
            self.frame = frame
            return forward(*args, **kwargs), tuple(frame.draws)

        wrapped = wrap(run)

        def keyed_forward(*args: Any, **kwargs: Any) -> Any:
            outer_frame = self.frame
            if outer_frame is None:
                return forward(*args, **kwargs)
            earlier_draws = self._block_draws.get(path, ())
            site_keys = region.site_keys(earlier_draws, self._device)
            self.frame = None
            try:
                output, draws = wrapped(
                    outer_frame.sample_keys, site_keys, self.sharding.state, args, kwargs
                )
            finally:
                self.frame = outer_frame
            # A block that runs again in the same pass must not repeat its masks.
            pairs = zip_longest(earlier_draws, draws, fillvalue=0)
            self._block_draws[path] = tuple(map(sum, pairs))
            return output

        if "forward" in vars(module):
            self._undo.callback(vars(module).update, forward=forward)
        else:
            self._undo.callback(vars(module).pop, "forward")
        vars(module)["forward"] = _BlockForward(module, keyed_forward)


def _shared_modules(model: nn.Module) -> set[nn.Module]:
    """Returns the modules that have several parents, and all the modules within those."""
    parent_counts = Counter(child for parent in model.modules() for child in parent.children())
    shared: set[nn.Module] = set()
    for module, count in parent_counts.items():
        if count > 1:
            shared.update(module.modules())
    return shared


def _may_draw(module: nn.Module) -> bool:
    """Returns whether the module has to be a site. Of PyTorch's leaf layers, only dropout does."""
    if type(module) is nn.Sequential:
        # A `Sequential` draws nothing itself. But a child that has several parents is not a site,
        # and that child's draws are keyed on the `Sequential`.
        return any(map(_may_draw, module.children()))
    is_builtin = type(module).__module__.startswith("torch.nn.")
    has_children = next(module.children(), None) is not None
    return not is_builtin or isinstance(module, _DROPOUT_MODULES) or has_children


class _SiteHook:
    """A forward hook that pushes its module's site onto the frame's stack, or pops it off."""

    def __init__(self, scope: RngScope | None, enter: bool) -> None:
        self.scope = scope
        self.enter = enter

    def __call__(self, module: Any, *_: object) -> None:
        frame = None if self.scope is None else self.scope.frame
        if frame is None:
            return
        if self.enter:
            # A block's child may be called from outside the block, where the frame may have fewer
            # sites. The remainder keeps the index in range.
            frame.site_stack.append(module._draw_site % len(frame.draws))
        else:
            frame.site_stack.pop()

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of the model is no part of the run, so its hooks do nothing.
        return _SiteHook, (None, self.enter)


class _BlockForward:
    """Stands in for a block's `forward`. A copy or a pickle of the block gets the plain method."""

    def __init__(self, module: nn.Module, call: ForwardFn) -> None:
        self.module = module
        self.call = call
        self.__signature__ = inspect.signature(module.forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        # A copy of the module must run its own weights, not the original's.
        return functools.partial, (type(self.module).forward, self.module)
