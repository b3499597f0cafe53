"""Compiles and recomputes the model, one block at a time."""

import logging
import types
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from oarlock import compat
from oarlock.nn.fused import Fused
from oarlock.random.scope import Call, Scope

log = logging.getLogger(__name__)


class Compiler:
    """`torch.compile` for training passes, and eager execution where kernels cannot be built."""

    def __init__(self) -> None:
        self._works = True
        self._code: dict[Any, types.CodeType] = {}

    def __call__(self, function: Any, kind: Any = None) -> Call:
        # Compiled variants hang on the code object, up to a limit. Like blocks share a copy of it.
        code = self._code.setdefault((function.__code__, kind), function.__code__.replace())
        copy = types.FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__
        )
        compiled = torch.compile(copy)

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
    model: nn.Module, blocks: list[str], scope: Scope, compile: bool, recompute: bool
) -> None:
    compiler = Compiler()
    for module in model.modules() if compile else ():
        if isinstance(module, Fused):
            module.compile_kernels(compiler)
    for path in blocks:
        block = model.get_submodule(path)

        def wrap(eager: Call, block: nn.Module = block) -> Call:
            run = compiler(eager, type(block)) if compile else eager

            def for_training(*args: Any) -> Any:
                # Evaluation stays eager: its last batch and its mode would each compile again.
                if not torch.is_grad_enabled():
                    return eager(*args)
                return _recomputed(run, block, args) if recompute else run(*args)

            return for_training

        scope.wrap_block(path, block, wrap)


def _recomputed(run: Call, block: nn.Module, args: tuple[Any, ...]) -> Any:
    is_rerun = False

    def run_once_for_buffers(*args: Any) -> Any:
        """The rerun updates copies, or batch norm would count each micro-batch twice."""
        nonlocal is_rerun
        norms = [m for m in block.modules() if isinstance(m, compat.BatchNorm)] if is_rerun else []
        kept = [(m, name, b) for m in norms for name, b in m.named_buffers(recurse=False)]
        is_rerun = True
        for module, name, buffer in kept:
            setattr(module, name, buffer.clone())
        try:
            return run(*args)
        finally:
            for module, name, buffer in kept:
                setattr(module, name, buffer)

    return checkpoint(run_once_for_buffers, *args, use_reentrant=False)
