"""Tracks which samples and which module are running, so that each random draw gets its own keys.

A *site* is a module that may draw, and site 0 stands for the task. Each pass has a `KeyFrame` for
all the sites. A block that is compiled or recomputed gets a frame of its own for each call, with
the keys as arguments, so that recomputing the block repeats its draws.
"""

import contextlib
import functools
import inspect
import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from oarlock import compat, host_copies
from oarlock.compat.interception import TracePatchedMethods
from oarlock.random.batch_dims import METHOD_PREFIX, BatchDimTable, DrawKind, Library
from oarlock.random.frames import DRAW_STRIDE, MAIN_STREAM, DrawCounts, FrameKeys, KeyFrame
from oarlock.random.seeds import derive_key, keys_for

ForwardFn = Callable[..., Any]

_SAMPLE_KEYS_PER_WINDOW = 4096
_MARKS = itertools.count(1)
_LAYERS_THAT_DRAW = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout, nn.RReLU, nn.RNNBase),
    *(nn.FractionalMaxPool2d, nn.FractionalMaxPool3d),
)


class DrawObserver(Protocol):
    """Is told of each draw while `random.learning` tries the model.

    Attributes:
        shares_keys: Whether every row of a draw is to get the same values.
    """

    shares_keys: bool

    def __call__(
        self, site: int, kind: DrawKind, shape: Sequence[int], values: Tensor | None
    ) -> None: ...

    def begin_stage(self) -> None:
        """Is called before each pipeline stage, which runs `forward` from its start again."""


class _SiteKeys:
    """The keys of consecutive sites: those of a block, or all of them."""

    def __init__(self, paths: list[str]) -> None:
        self._paths = paths
        self._cache: dict[tuple[int, ...], Tensor] = {}

    def after(self, draws: tuple[int, ...], device: torch.device) -> Tensor:
        """Returns each site's key, advanced by the `draws` that the site has made in this pass."""
        if draws not in self._cache:
            keys = [
                (derive_key(path) + count * DRAW_STRIDE) % 2**32
                for path, count in itertools.zip_longest(self._paths, draws, fillvalue=0)
            ]
            on_host = torch.tensor(keys, device="cpu")
            on_device = on_host.to(device, non_blocking=True)
            self._cache[draws] = host_copies.remember(on_device, on_host)
        return self._cache[draws]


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
        frame: The source of keys for the code that is running, or None outside a pass.
        positions: The global positions of the samples in the current pass.
        paths: Each site's module path.
        tables: For each mode, such as "train", the `BatchDimTable` of each site.
        unknown_draws: The site and the kind of each draw since `begin_batch` that its table did not
            cover, with the positions of a pass that made it. Its `BatchDim` has been guessed.
        observer: An optional object that is told of each draw. Blocks then run as they are written.
        patched_methods: The stand-ins for methods of `Tensor`, by their `__name__`.
        forward_kinds: The kinds of all the draws that eager forward passes have made.
        thread: The thread that runs the pass.
        pass_seed: The seed of PyTorch's global generator at the start of the pass.
        seeded: The libraries whose global generators the caller has seeded in this pass.
    """

    def __init__(self, model: nn.Module, blocks: list[str], device: torch.device) -> None:
        self.frame: KeyFrame | None = None
        self.positions: Sequence[int] = range(0)
        self.paths = ["<task>"]
        self.tables: dict[str, list[BatchDimTable]] = defaultdict(self._empty_tables)
        self.observer: DrawObserver | None = None
        self.patched_methods: dict[str, ForwardFn] = {}
        self.forward_kinds: set[DrawKind] = set()
        self.thread = 0
        self.pass_seed = 0
        self.seeded: tuple[Library, ...] = ()
        self._device = device
        self.pass_frame: KeyFrame | None = None
        self._key = 0
        self._windows: dict[int, _SampleKeyWindow] = {}
        self._last_batch_key: tuple[tuple[int, int], Tensor] | None = None
        self._block_sites: dict[str, range] = {}
        self._undo = contextlib.ExitStack()
        self._add_sites(model, set(blocks))
        self._site_keys = _SiteKeys(self.paths)
        self.begin_batch(0)

    def _add_sites(self, model: nn.Module, blocks: set[str]) -> None:
        """Numbers the sites in the order of `named_modules`, which keeps a block's together."""
        # A module with several parents has no single path, so it is not a site. Its draws are keyed
        # as draws of the site that calls it.
        shared = _shared_modules(model)
        for path, module in model.named_modules():
            if path not in blocks and (module in shared or not _may_draw(module)):
                continue
            site = len(self.paths)
            self.paths.append(path)
            block = next((b for b in self._block_sites if not b or path.startswith(f"{b}.")), None)
            if path in blocks:
                block = path
                self._block_sites[block] = range(site, site)
            first_site = 0
            if block is not None:
                first_site = self._block_sites[block].start
                self._block_sites[block] = range(first_site, site + 1)
            self._hook_site(module, site, site - first_site)

    def _hook_site(self, module: nn.Module, site: int, site_in_block: int) -> None:
        vars(module).update(_draw_site=site, _draw_site_in_block=site_in_block)
        self._undo.callback(vars(module).pop, "_draw_site")
        self._undo.callback(vars(module).pop, "_draw_site_in_block")
        self._undo.enter_context(module.register_forward_pre_hook(_SiteHook(self, enter=True)))
        self._undo.enter_context(module.register_forward_hook(_SiteHook(self, enter=False)))

    def _empty_tables(self) -> list[BatchDimTable]:
        return [{} for _ in self.paths]

    def close(self) -> None:
        """Removes the hooks and wrappers, which leaves the model as it was found."""
        self._undo.close()

    def begin_batch(self, number: int) -> None:
        """Begins the passes of a global batch. `number` keys the draws that its samples share."""
        self._batch_number = number
        self._rewinds: dict[int, Callable[[], None]] = {}
        self.unknown_draws: dict[tuple[int, DrawKind], Sequence[int]] = {}

    @contextlib.contextmanager
    def for_samples(self, key: int, positions: Sequence[int], mode: str = "") -> Iterator[None]:
        """Wraps one forward pass over a micro-batch, and provides the keys for its random draws.

        Args:
            key: The key from which the samples' keys are derived. It includes the run's seed.
            positions: The global positions of the samples in the micro-batch.
            mode: Which of the `tables` to use.
        """
        site_keys = self._site_keys.after((), self._device)
        keys = FrameKeys(
            self._sample_keys(key, positions),
            self._batch_key,
            site_keys,
            {},
            self.tables[mode],
            {},
        )
        frame = KeyFrame(keys, len(self.paths), is_block=False)
        outer_frame = self.frame
        outer_pass = self.pass_frame, self._key, self.positions
        self.frame = frame
        self.pass_frame = frame
        self._key = key
        self.positions = positions
        if outer_frame is None:
            self.thread = threading.get_ident()
            self.pass_seed = torch.default_generator.initial_seed()
            self.seeded = ()
        try:
            yield
        finally:
            self.unknown_draws.update(dict.fromkeys(frame.counts.unknown, positions))
            self.frame = outer_frame
            # Passes nest when a loss that needs all the samples at once, such as a contrastive
            # loss, is computed in the middle of a micro-batch's pass.
            if outer_frame is not None:
                self.pass_frame, self._key, self.positions = outer_pass

    def _batch_key(self) -> Tensor:
        """Returns the key of the draws that all samples of the batch share."""
        wanted = (self._key, self._batch_number)
        if self._last_batch_key is None or self._last_batch_key[0] != wanted:
            positions = range(self._batch_number, self._batch_number + 1)
            self._last_batch_key = wanted, self._sample_keys(self._key ^ 1, positions)
        return self._last_batch_key[1]

    def _sample_keys(self, key: int, positions: Sequence[int]) -> Tensor:
        """Returns the keys of the samples at these positions, on the device.

        Many keys are made at once, so that most passes neither call NumPy nor copy to the device.
        """
        window = self._windows.get(key)
        is_consecutive = isinstance(positions, range)
        start = positions[0] if is_consecutive else min(positions)
        stop = positions[-1] + 1 if is_consecutive else max(positions) + 1
        if window is None or start < window.start or stop > window.stop:
            # The other passes of a regrouped batch may have earlier samples.
            first = start if is_consecutive else max(0, start - _SAMPLE_KEYS_PER_WINDOW // 4)
            last = max(stop, first + _SAMPLE_KEYS_PER_WINDOW)
            high_bits = keys_for(key, np.arange(first, last)) >> np.uint64(32)
            with torch.inference_mode(False):
                on_host = torch.from_numpy(high_bits.astype(np.int64))
                on_device = on_host.to(self._device, non_blocking=True)
            window = _SampleKeyWindow(first, last, on_host, on_device)
            self._windows[key] = window
        if not is_consecutive:
            on_host = window.on_host[[position - window.start for position in positions]]
            return host_copies.remember(on_host.to(self._device, non_blocking=True), on_host)
        first = start - window.start
        # This is a copy, because compiled code guards on a view's base, and could recompile.
        keys = window.on_device.narrow_copy(0, first, len(positions))
        if not keys.is_cpu:
            host_copies.remember(keys, window.on_host.narrow(0, first, len(positions)))
        return keys

    def snapshot(self, library: Library | None = None) -> Callable[[], None]:
        """Returns a function that rewinds the draws to this point, so that they can be repeated.

        Given a `library`, it rewinds only the draws of that one, except for a recomputation. It
        does nothing once a pass over other samples has begun.
        """
        this_pass = (self._key, self.positions)
        current_frames = self.frame, self.pass_frame
        seeded = self.seeded
        frames = [frame.snapshot() for frame in set(current_frames) if frame is not None]

        def rewind() -> None:
            if (self._key, self.positions) != this_pass:
                return
            only = None if compat.is_in_backward() else library
            for rewind_frame in frames:
                rewind_frame(only)
            kept = (name for name in self.seeded if only not in (None, name))
            self.seeded = (*kept, *(name for name in seeded if only in (None, name)))
            if only is None:
                self.frame, self.pass_frame = current_frames

        return rewind

    def save_rewind(self, library: Library | None) -> int:
        """Keeps a `snapshot` until the next batch, and returns the mark to `rewind_to` it."""
        mark = next(_MARKS)
        self._rewinds[mark] = self.snapshot(library)
        return mark

    def rewind_to(self, mark: int) -> bool:
        """Rewinds the draws, and returns True, if the mark is one of this batch."""
        if mark in self._rewinds:
            self._rewinds[mark]()
        return mark in self._rewinds

    def wrap_block(
        self, path: str, module: nn.Module, wrap: Callable[[ForwardFn], ForwardFn]
    ) -> None:
        """Applies `wrap` to a block's `forward`, in a way that keeps the block's draws the same.

        `wrap` may compile the function that it is given, or recompute it in the backward pass. So
        that function does not read the keys from this object. It takes them as arguments, and
        returns what has been drawn, along with the block's output.
        """
        sites = self._block_sites[path]
        site_count = len(sites)
        site_keys = _SiteKeys(self.paths[sites.start : sites.stop])
        forward = module.forward

        def run(
            keys: FrameKeys,
            calls_methods: bool,
            args: tuple[Any, ...],
            kwargs: dict[str, Any],
        ) -> tuple[Any, DrawCounts]:
            frame = KeyFrame(keys, site_count, is_block=True)
            self.frame = frame
            if calls_methods and torch.compiler.is_compiling():
                with TracePatchedMethods(self.patched_methods):
                    return forward(*args, **kwargs), frame.counts
            return forward(*args, **kwargs), frame.counts

        wrapped = wrap(run)

        def keyed_forward(*args: Any, **kwargs: Any) -> Any:
            outer_frame = self.frame
            pass_frame = self.pass_frame
            if outer_frame is None or pass_frame is None or self.observer is not None:
                return forward(*args, **kwargs)
            # A block that runs again in the same pass must not repeat its masks.
            draws, calls, _ = pass_frame.counts
            earlier = {stream: n[sites.start : sites.stop] for stream, n in draws.items()}
            keys = pass_frame.keys._replace(
                batch=self._batch_key(),
                sites=site_keys.after((), self._device),
                advanced_sites={
                    stream: site_keys.after(tuple(counts), self._device)
                    for stream, counts in earlier.items()
                    if stream == MAIN_STREAM or any(counts)
                },
                tables=pass_frame.keys.tables[sites.start : sites.stop],
                earlier_calls={site - sites.start: calls[site] for site in sites if site in calls},
            )
            names = (name for table in keys.tables for name, _, _ in table)
            calls_methods = any(name.startswith(METHOD_PREFIX) for name in names)
            self.frame = None
            try:
                output, counts = wrapped(keys, calls_methods, args, kwargs)
            finally:
                self.frame = outer_frame
            pass_frame.add_block_counts(sites.start, counts)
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
    """Returns whether the module has to be a site. Few of PyTorch's leaf layers do."""
    if type(module) is nn.Sequential:
        # A `Sequential` draws nothing itself. But a child that has several parents is not a site,
        # and that child's draws are keyed on the `Sequential`.
        return any(map(_may_draw, module.children()))
    is_builtin = type(module).__module__.startswith("torch.nn.")
    has_children = next(module.children(), None) is not None
    return not is_builtin or isinstance(module, _LAYERS_THAT_DRAW) or has_children


class _SiteHook:
    """A forward hook that pushes its module's site onto the frame's stack, or pops it off."""

    def __init__(self, scope: RngScope | None, enter: bool) -> None:
        self.scope = scope
        self.enter = enter

    def __call__(self, module: Any, *_: object) -> None:
        frame = None if self.scope is None else self.scope.frame
        if frame is None:
            return
        if not self.enter:
            frame.site_stack.pop()
        elif frame.is_block:
            # A block may call a module from outside it, whose number may be past the block's sites.
            frame.site_stack.append(module._draw_site_in_block % frame.site_count)
        else:
            frame.site_stack.append(module._draw_site)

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
