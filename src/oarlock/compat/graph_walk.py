"""Runs the operators of a backward pass by walking the graph, without autograd's engine.

Oarlock needs that to inspect a model in a forked process. On a machine with a GPU, the engine
refuses to run in a forked child if the parent has already run a backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.utils.checkpoint import GraphExecGroup

from oarlock.compat import node_sequence_number


def dry_run_backward(
    outputs: Sequence[Tensor], before_node: Callable[[Node], None] = lambda node: None
) -> None:
    """Runs each backward node behind the outputs once, with zeros for its incoming gradients.

    That shows which operators a backward pass runs, for example to count them. It computes no
    gradients. `before_node` is called with each node just before the node runs.
    """
    # Within a `GraphExecGroup`, a checkpointed region is recomputed once, and not for each of its
    # nodes.
    with torch.no_grad(), GraphExecGroup():
        for node in _backward_nodes(outputs):
            before_node(node)
            gradients = [
                torch.zeros(metadata.shape, dtype=metadata.dtype, device=outputs[0].device)
                for metadata in node._input_metadata
            ]
            run: Any = node.apply if isinstance(node, BackwardCFunction) else node
            run(*gradients)


def _backward_nodes(outputs: Sequence[Tensor]) -> list[Node]:
    """Returns the nodes behind the outputs, in the engine's order: the last one created is first.

    The nodes that accumulate a leaf's gradient are left out.
    """
    nodes: set[Node] = set()
    pending = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        is_leaf = hasattr(node, "variable")
        if node is not None and node not in nodes and not is_leaf:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return sorted(nodes, key=node_sequence_number, reverse=True)
