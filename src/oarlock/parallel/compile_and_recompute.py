"""Applies `torch.compile` and activation recomputation to a model, one block at a time.

Recomputation is what PyTorch calls activation checkpointing. A block is compiled or recomputed only
while gradients are enabled. Blocks of one class share their compiled code.
"""

import contextlib
import functools
import logging
import types
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from oarlock import compat
from oarlock.compat.fsdp import is_in_transform
from oarlock.nn.fused import Fused
from oarlock.parallel.buffers import BufferVersion, buffer_slots, replace_buffers
from oarlock.parallel.effects import Snapshot
from oarlock.parallel.selective_recompute import keep_costly_results
from oarlock.random.keys import ForwardFn, RngScope
from oarlock.split.compiling import compile_split

log = logging.getLogger(__name__)

_LARGE_BUFFER_ELEMENTS = 1 << 16


class BlockCompiler:
    """Compiles functions with `torch.compile`, and runs them eagerly if kernels cannot be built.

    Args:
        upcast_dtypes: The dtypes whose matrix products are to be computed in fp32.
        is_split: Whether the functions may meet tensors that are split between ranks.

    Attributes:
        is_dynamic: Whether the sizes of the inputs will vary, so that the first compilation is to
            be for any sizes. It has to be set before the first call.
    """

    def __init__(self, upcast_dtypes: Sequence[torch.dtype] = (), is_split: bool = False) -> None:
        self._is_split = is_split
        self.is_compiling = True
        self.is_dynamic = False
        self._options = None
        if upcast_dtypes:
            from oarlock.compat.upcast_pass import compiler_options

            self._options = compiler_options(list(upcast_dtypes))
        self._code_copies: dict[tuple[types.CodeType, type | None], types.CodeType] = {}

    def give_up(self, cause: str) -> None:
        """Runs everything eagerly from now on, and says why."""
        self.is_compiling = False
        log.warning("Cannot compile here, so the model runs eagerly: %s", cause)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Runs everything eagerly within the block, so that other shapes cause no recompilation."""
        was_compiling = self.is_compiling
        self.is_compiling = False
        try:
            yield
        finally:
            self.is_compiling = was_compiling

    def __call__(self, function: ForwardFn, block_class: type | None = None) -> ForwardFn:
        """Returns a compiled version of a plain function that takes positional arguments.

        If the function runs a block of the model, `block_class` is that block's class.
        """
        # Dynamo caches compiled variants on the code object, up to a limit. So each class of block
        # gets a copy of the code object, which all blocks of that class share.
        key = (function.__code__, block_class)
        code = self._code_copies.setdefault(key, function.__code__.replace())
        copy = types.FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )

        @functools.cache
        def compiled() -> ForwardFn:
            dynamic = self.is_dynamic or None
            if self._is_split and block_class is not None:
                return compile_split(copy, self._options, dynamic)
            return torch.compile(copy, dynamic=dynamic, options=self._options)

        def run(*args: Any) -> Any:
            if self.is_compiling and not torch.compiler.is_compiling():
                try:
                    return compiled()(*args)
                except compat.compiler_errors() as error:
                    first_paragraph = str(error).strip().split("\n\n")[0]
                    self.give_up(first_paragraph.replace("\n", " ")[:300])
            return function(*args)

        return run


@dataclass
class Recomputation:
    """Which of a rank's blocks are recomputed, and how.

    Attributes:
        blocks: The number of blocks.
        count: How many of them are recomputed, from the first on. It may change between steps.
        is_selective: Whether the results of the costly operators are kept.
    """

    blocks: int
    count: int
    is_selective: bool


def wrap_blocks(
    model: nn.Module,
    blocks: list[str],
    scope: RngScope,
    compiler: BlockCompiler | None,
    recomputation: Recomputation,
) -> None:
    """Wraps the `forward` of each module in `blocks`, to compile or recompute it in training.

    The blocks are compiled if there is a `compiler`, which also compiles the kernels of the model's
    `Fused` layers. `scope` keeps the blocks' random draws the same when they are recomputed.
    """
    if compiler:
        for module in model.modules():
            if isinstance(module, Fused):
                module.compile_kernels(compiler)
    for index, path in enumerate(blocks):
        block = model.get_submodule(path)
        wrap = functools.partial(_wrap_forward, block, compiler, recomputation, index)
        scope.wrap_block(path, block, wrap)


def _wrap_forward(
    block: nn.Module,
    compiler: BlockCompiler | None,
    recomputation: Recomputation,
    index: int,
    eager: ForwardFn,
) -> ForwardFn:
    """Returns a block's `forward`, compiled and recomputed as asked while gradients are enabled."""
    keeping = compiler(eager, type(block)) if compiler else eager
    recomputing = _RecomputedForward(keeping, block, recomputation.is_selective)

    def forward(*args: Any) -> Any:
        # Evaluation stays eager. Eval mode, and a short last batch, would each cause a recompile.
        # A `torch.func` transform can neither recompute nor differentiate compiled code.
        if not torch.is_grad_enabled() or is_in_transform():
            return eager(*args)
        if index >= recomputation.count:
            return keeping(*args)
        if recomputation.is_selective and compiler and compiler.is_compiling:
            with compat.recompute_cheap_operators():
                return keeping(*args)
        return recomputing(*args)

    return forward


@contextlib.contextmanager
def count_saved_bytes() -> Iterator[list[int]]:
    """Yields a list that gets the size of all that autograd saves. No backward pass can follow."""
    sizes: list[int] = []
    seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def count(tensor: torch.Tensor) -> None:
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            if storage not in seen:
                seen.add(storage)
                sizes.append(storage.nbytes())

    with torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing):
        yield sizes


class _RecomputedForward:
    """Runs a block without keeping its activations, and runs it again in the backward pass.

    The second run works on copies of the block's buffers as they were before the first run. So it
    neither sees nor repeats what the first run did to them. It also gets the first run's weights,
    which `torch.func.functional_call` may have taken out of the block since, and finds the lists,
    dicts and caches among its arguments as the first run found them.
    """

    def __init__(self, forward: ForwardFn, block: nn.Module, is_selective: bool) -> None:
        self._contexts = keep_costly_results if is_selective else noop_context_fn
        self._forward = forward
        self._slots = buffer_slots(block)
        self._has_run = False
        self._weight_dicts = [compat.parameter_and_buffer_dicts(m)[0] for m in block.modules()]

    def __call__(self, *args: Any) -> Any:
        slots = self._slots
        buffers = [getattr(*slot) for slot in slots]
        copies = [buffer.clone() for buffer in buffers]
        versions = list(map(BufferVersion, buffers))
        weights = [dict(current) for current in self._weight_dicts]
        arguments = Snapshot({"arguments": args}, {})
        has_started = False

        def run(*args: Any) -> Any:
            nonlocal has_started
            is_rerun = has_started
            has_started = True
            if not is_rerun:
                return self._forward(*args)
            with (
                replace_buffers(slots, copies),
                _replace_weights(self._weight_dicts, weights),
                arguments.rewound(),
            ):
                return self._forward(*args)

        output = checkpoint(run, *args, use_reentrant=False, context_fn=self._contexts)
        if not self._has_run:
            # A large buffer that the first pass left alone, such as a mask, is not copied again.
            self._has_run = True
            self._slots = [
                slot
                for slot, buffer, version in zip(slots, buffers, versions, strict=True)
                if buffer.numel() < _LARGE_BUFFER_ELEMENTS or not version.matches(getattr(*slot))
            ]
        return output


@contextlib.contextmanager
def _replace_weights(
    dicts: list[dict[str, Any]], replacements: list[dict[str, Any]]
) -> Iterator[None]:
    """Puts other tensors into the modules' dicts of parameters for a `with` block."""
    swaps = [
        (current, name, current[name], weight)
        for current, weights in zip(dicts, replacements, strict=True)
        for name, weight in weights.items()
        if current[name] is not weight
    ]
    for current, name, _, weight in swaps:
        current[name] = weight
    try:
        yield
    finally:
        for current, name, original, _ in swaps:
            current[name] = original
