"""A pass for `torch.compile` that computes 16-bit matrix products in fp32 on a CPU.

It does for compiled code what `cpu.upcast` does for eager kernels, and that module gives the
reason. With the casts in the graph, the compiler fuses them into the kernels around each product.
Importing this module imports the compiler.
"""

import functools
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node, map_arg

_aten = torch.ops.aten
_MATMULS = [getattr(_aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm")]
# Maps each view operator to the one that repeats it on the upcast tensor.
_VIEWS = {
    _aten.permute.default: _aten.permute.default,
    _aten.expand.default: _aten.expand.default,
    _aten.reshape.default: _aten.reshape.default,
    _aten.view.default: _aten.reshape.default,  # The result of a cast may have other strides.
}
_CAST = torch.ops.prims.convert_element_type.default


class _UpcastPass(CustomGraphPass):
    """Rewrites each product in one of the dtypes as casts to fp32, a product and a cast back."""

    def __init__(self, dtypes: list[torch.dtype]) -> None:
        self._dtypes = dtypes

    def uuid(self) -> bytes:
        """Identifies the pass in the keys of the compiler's cache."""
        return get_hash_for_files((__file__,), str(self._dtypes))

    def __call__(self, graph: Graph) -> None:
        def add_node(operator: Any, *args: Any, **kwargs: Any) -> Node:
            """Inserts a call, with the fake result that later passes expect a node to have."""
            node = graph.call_function(operator, args, kwargs)
            fake_args, fake_kwargs = map_arg((args, kwargs), lambda arg: arg.meta["val"])
            with fake_args[0].fake_mode:
                node.meta["val"] = operator(*fake_args, **fake_kwargs)
            return node

        @functools.cache
        def upcast(node: Any) -> Node:
            """Returns the node in fp32. For a view, it casts the base and repeats the view.

            A gradient is used both as it is and transposed, and so gets only one cast.
            """
            if node.target in _VIEWS:
                base = upcast(node.args[0])
                return add_node(_VIEWS[node.target], base, *node.args[1:], **node.kwargs)
            return add_node(_CAST, node, torch.float32)

        matmuls = [node for node in graph.nodes if node.target in _MATMULS]
        for node in matmuls:
            result = node.meta["val"]
            if result.is_cpu and result.dtype in self._dtypes:
                with graph.inserting_before(node):
                    product = add_node(node.target, *map(upcast, node.args), **node.kwargs)
                    node.replace_all_uses_with(add_node(_CAST, product, result.dtype))
                graph.erase_node(node)


def compiler_options(dtypes: list[torch.dtype]) -> dict[str, Any]:
    """Returns the `options` for `torch.compile` that upcast the products in these dtypes."""
    if torch.__version__ < "2.13":
        # The compiler of these versions would optimise away the rounding to 16 bits, so the upcast
        # is left to `cpu.upcast`'s kernels.
        return {}
    return {
        "post_grad_custom_pre_pass": _UpcastPass(dtypes),
        # Without this the compiler would drop each cast to 16 bits and back, and compute in fp32.
        "emulate_precision_casts": True,
    }
