"""Runs the operators of a backward pass without autograd's engine.

The engine refuses to run in a fork of a process that has used it on a machine with a GPU.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import GraphExecGroup


def _nodes_behind(outputs: Sequence[Tensor]) -> list[Any]:
    """Returns them in the engine's order, which is the reverse of the forward pass's."""
    found: set[Any] = set()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and not hasattr(node, "variable"):
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sorted(found, key=lambda node: -node._sequence_nr())


def dry_run_backward(
    outputs: Sequence[Tensor], before_node: Callable[[Any], None] = lambda node: None
) -> None:
    """Gives each node zeros for gradients. That serves to count operations, and for no values."""
    # Within the group, a checkpointed region is recomputed once, and not for each of its nodes.
    with torch.no_grad(), GraphExecGroup():
        for node in _nodes_behind(outputs):
            before_node(node)
            gradients = [
                torch.zeros(wanted.shape, dtype=wanted.dtype, device=outputs[0].device)
                for wanted in node._input_metadata
            ]
            run = node.apply if isinstance(node, BackwardCFunction) else node
            run(*gradients)
