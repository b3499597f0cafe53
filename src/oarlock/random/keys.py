"""Tracks which module is running and how often it has drawn, to give each draw its keys."""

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
from oarlock.random.activation_sharding import ActivationSharding
from oarlock.random.seeds import derive_key, keys_for

ForwardFn = Callable[..., Any]

_CALL_STRIDE = 0x2545F491
_WINDOW = 4096
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class KeyRegion:
    """The modules that may draw within one block, or within the rest of the model."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths
        self._site_keys: dict[tuple[Any, ...], Tensor] = {}

    def site_keys(self, calls: tuple[int, ...], device: torch.device) -> Tensor:
        """Each module's key, moved on by the draws that it has made in this pass."""
        if (calls, device) not in self._site_keys:
            keys = [
                (derive_key(path) + count * _CALL_STRIDE) % 2**32
                for path, count in zip_longest(self.paths, calls, fillvalue=0)
            ]
            on_host = torch.tensor(keys, device="cpu")
            on_device = on_host.to(device, non_blocking=True)
            self._site_keys[calls, device] = host_copies.remember(on_device, on_host)
        return self._site_keys[calls, device]


class KeyFrame:
    """One run of a region. It holds keys as tensors, so all blocks can share compiled code."""

    def __init__(self, sample_keys: Tensor, site_keys: Tensor, sites: int) -> None:
        self.sample_keys = sample_keys
        self.site_keys = site_keys
        self.calls = [0] * sites
        self.running = [0]

    def next_keys(self, on_host: bool = False) -> Tensor:
        sample_keys = host_copies.on_host(self.sample_keys) if on_host else self.sample_keys
        site_keys = host_copies.on_host(self.site_keys) if on_host else self.site_keys
        site = self.running[-1]
        key = site_keys[site] + self.calls[site] * _CALL_STRIDE
        self.calls[site] += 1
        return (sample_keys + key).int()


class _Window(NamedTuple):
    """The keys of the samples from `start` up to `stop`."""

    start: int
    stop: int
    on_host: Tensor
    on_device: Tensor


class RngScope:
    """Keys draws on the sample, the module's path and the draw's number within the pass."""

    def __init__(
        self, model: nn.Module, blocks: list[str], device: torch.device, places: ActivationSharding
    ) -> None:
        self.frame: KeyFrame | None = None
        self.sharding = places
        self._device = device
        self.positions = range(0)
        """Those of the samples in the pass under way."""
        self.saw_folded_batch = False
        """Whether dropout has met a first dimension with several rows for each sample."""
        self._key = 0
        self._windows: dict[int, _Window] = {}
        self._calls: dict[str, tuple[int, ...]] = {}
        self._regions = {path: KeyRegion([path]) for path in blocks}
        self._outside = KeyRegion(["<task>"])
        self._undo = contextlib.ExitStack()
        parents = Counter(child for parent in model.modules() for child in parent.children())
        shared = {m for module, count in parents.items() if count > 1 for m in module.modules()}
        for path, module in model.named_modules():
            # A module that several parents share draws on its caller's account, as its parts do.
            if path in self._regions or module in shared or not _may_draw(module):
                continue
            inside = (r for block, r in self._regions.items() if path.startswith(block + "."))
            region = self._regions.get("") or next(inside, self._outside)
            vars(module)["_draw_site"] = len(region.paths)
            region.paths.append(path)
            self._undo.callback(vars(module).pop, "_draw_site")
            self._undo.enter_context(module.register_forward_pre_hook(_Hook(self, enter=True)))
            self._undo.enter_context(module.register_forward_hook(_Hook(self, enter=False)))

    def close(self) -> None:
        """Leaves the model as it was found."""
        self._undo.close()

    def _sample_keys(self, key: int, positions: range) -> Tensor:
        """Many are made at once, so that most passes neither call NumPy nor copy to the device."""
        window = self._windows.get(key)
        if window is None or positions.start < window.start or positions.stop > window.stop:
            stop = max(positions.stop, positions.start + _WINDOW)
            made = keys_for(key, np.arange(positions.start, stop)) >> np.uint64(32)
            with torch.inference_mode(False):
                on_host = torch.from_numpy(made.astype(np.int64))
                on_device = on_host.to(self._device, non_blocking=True)
            window = _Window(positions.start, stop, on_host, on_device)
            self._windows[key] = window
        first = positions.start - window.start
        # A copy, because compiled code tells views apart by their base.
        keys = window.on_device.narrow_copy(0, first, len(positions))
        if not keys.is_cpu:
            host_copies.remember(keys, window.on_host.narrow(0, first, len(positions)))
        return keys

    @contextlib.contextmanager
    def for_samples(
        self, key: int, positions: range, splits_sequences: bool = False
    ) -> Iterator[None]:
        """One pass over the samples at these positions."""
        sample_keys = self._sample_keys(key, positions)
        site_keys = self._outside.site_keys((), self._device)
        outer = self.frame
        was_splitting = self.sharding.splits_sequences
        around = self._calls, self._key, self.positions
        self.frame = KeyFrame(sample_keys, site_keys, len(self._outside.paths))
        self._calls = {}
        self._key = key
        self.positions = positions
        self.sharding.reset(splits_sequences)
        try:
            yield
        finally:
            self.frame = outer
            self.sharding.reset(was_splitting)
            if outer is not None:  # Coupled samples are scored in the middle of a pass.
                self._calls, self._key, self.positions = around

    def snapshot(self) -> Callable[[], None]:
        """A function that takes the draws back to this point, for as long as the pass lasts."""
        this_pass = (self._key, self.positions)
        frame = self.frame
        block_calls = dict(self._calls)
        split = self.sharding.split
        calls, running = (frame.calls.copy(), frame.running.copy()) if frame else ([], [])

        def go_back() -> None:
            if (self._key, self.positions) == this_pass:
                self.sharding.return_to(split)
                self.frame = frame
                self._calls = dict(block_calls)
                if frame is not None:
                    frame.calls = calls.copy()
                    frame.running = running.copy()

        return go_back

    def wrap_block(
        self, path: str, module: nn.Module, wrap: Callable[[ForwardFn], ForwardFn]
    ) -> None:
        """Makes a block draw the same however `wrap` compiles or reruns its `forward`."""
        region = self._regions[path]
        forward = module.forward
        sites = len(region.paths)

        def run(sample_keys: Tensor, site_keys: Tensor, split: Any, args: Any, kwargs: Any) -> Any:
            self.sharding.return_to(split)
            frame = self.frame = KeyFrame(sample_keys, site_keys, sites)
            return forward(*args, **kwargs), tuple(frame.calls)

        wrapped = wrap(run)

        def keyed_forward(*args: Any, **kwargs: Any) -> Any:
            outer = self.frame
            if outer is None:
                return forward(*args, **kwargs)
            before = self._calls.get(path, ())
            site_keys = region.site_keys(before, self._device)
            self.frame = None
            try:
                output, calls = wrapped(
                    outer.sample_keys, site_keys, self.sharding.split, args, kwargs
                )
            finally:
                self.frame = outer
            self._calls[path] = tuple(map(sum, zip_longest(before, calls, fillvalue=0)))
            return output

        if "forward" in vars(module):
            self._undo.callback(vars(module).update, forward=forward)
        else:
            self._undo.callback(vars(module).pop, "forward")
        vars(module)["forward"] = _Forward(module, keyed_forward)


def _may_draw(module: nn.Module) -> bool:
    is_pytorchs = type(module).__module__.startswith("torch.nn.")
    if type(module) is nn.Sequential:  # A shared child would draw on its account.
        return any(map(_may_draw, module.children()))
    return not is_pytorchs or isinstance(module, _DROPOUTS) or any(True for _ in module.children())


class _Hook:
    def __init__(self, scope: RngScope | None, enter: bool) -> None:
        self.scope = scope
        self.enter = enter

    def __call__(self, module: Any, *_: Any) -> None:
        frame = None if self.scope is None else self.scope.frame
        if frame is not None:
            if self.enter:
                # A block's child may be called from outside the block.
                frame.running.append(module._draw_site % len(frame.calls))
            else:
                frame.running.pop()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (None, self.enter)  # A copy of the model is no part of the run.


class _Forward:
    def __init__(self, module: nn.Module, call: ForwardFn) -> None:
        self.module = module
        self.call = call
        self.__signature__ = inspect.signature(module.forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the module must run its own weights, not the original's.
        return functools.partial, (type(self.module).forward, self.module)
