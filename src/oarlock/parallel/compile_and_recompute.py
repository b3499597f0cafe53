"""Compiles and recomputes the model, one block at a time."""

import contextlib
import logging
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from oarlock import compat
from oarlock.nn.fused import Fused
from oarlock.parallel.buffers import BufferVersion, buffer_slots, replace_buffers
from oarlock.random.keys import ForwardFn, RngScope

log = logging.getLogger(__name__)

_LARGE = 1 << 16


class BlockCompiler:
    """`torch.compile` for training passes, and eager execution where kernels cannot be built."""

    def __init__(self, widened: Sequence[torch.dtype] = ()) -> None:
        """Products in the `widened` types run through fp32."""
        self._works = True
        self._options = None
        if widened:
            from oarlock.compat.upcast_pass import compiler_options

            self._options = compiler_options(list(widened))
        self._code: dict[Any, types.CodeType] = {}

    def __call__(self, function: Any, kind: Any = None) -> ForwardFn:
        # Compiled variants hang on the code object, up to a limit. Like blocks share a copy of it.
        code = self._code.setdefault((function.__code__, kind), function.__code__.replace())
        copy = types.FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        compiled = torch.compile(copy, options=self._options)

        def run(*args: Any) -> Any:
            if self._works and not torch.compiler.is_compiling():
                try:
                    return compiled(*args)
                except compat.compiler_errors() as error:
                    self._works = False
                    cause = str(error).strip().split("\n\n")[0].replace("\n", " ")[:300]
                    log.warning("Cannot compile here, so the model runs eagerly: %s", cause)
            return function(*args)

        return run


def wrap_blocks(
    model: nn.Module,
    blocks: list[str],
    scope: RngScope,
    compiler: BlockCompiler | None,
    recompute: bool,
) -> None:
    for module in model.modules():
        if compiler and isinstance(module, Fused):
            module.compile_kernels(compiler)
    for path in blocks:
        block = model.get_submodule(path)

        def wrap(eager: ForwardFn, block: nn.Module = block) -> ForwardFn:
            run = compiler(eager, type(block)) if compiler else eager
            run = _Recomputed(run, block) if recompute else run

            def for_training(*args: Any) -> Any:
                # Evaluation stays eager: its last batch and its mode would each compile again.
                if not torch.is_grad_enabled():
                    return eager(*args)
                return run(*args)

            return for_training

        scope.wrap_block(path, block, wrap)


class _Recomputed:
    """The rerun works on copies of the buffers as they were, so that it neither sees nor repeats
    what the first run did to them."""

    def __init__(self, run: ForwardFn, block: nn.Module) -> None:
        self._run = run
        self._slots = buffer_slots(block)
        self._has_run = False

    def __call__(self, *args: Any) -> Any:
        slots = self._slots
        buffers = [getattr(*slot) for slot in slots]
        copies = [buffer.clone() for buffer in buffers]
        stamps = list(map(BufferVersion, buffers))
        is_rerun = False

        def run(*args: Any) -> Any:
            nonlocal is_rerun
            was_rerun = is_rerun
            is_rerun = True
            with replace_buffers(slots, copies) if was_rerun else contextlib.nullcontext():
                return self._run(*args)

        output = checkpoint(run, *args, use_reentrant=False)
        if not self._has_run:  # A large table that a pass leaves alone is not copied again.
            self._has_run = True
            self._slots = [
                slot
                for slot, buffer, stamp in zip(slots, buffers, stamps, strict=True)
                if buffer.numel() < _LARGE or not stamp.matches(getattr(*slot))
            ]
        return output
