"""The private PyTorch names with which compiled code widens its 16-bit products itself.

The compiler then fuses the casts into the kernels around each product. See `cpu/widening.py`.
"""

import functools
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node, map_arg

_aten = torch.ops.aten
_PRODUCTS = [getattr(_aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm")]
_VIEWS = {view.default: view.default for view in (_aten.permute, _aten.expand, _aten.reshape)}
_VIEWS[_aten.view.default] = _aten.reshape.default  # A cast may have other strides.
_CAST = torch.ops.prims.convert_element_type.default


class _Widening(CustomGraphPass):
    def __init__(self, dtypes: list[torch.dtype]) -> None:
        self._dtypes = dtypes

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,), str(self._dtypes))

    def __call__(self, graph: Graph) -> None:
        def call(operator: Any, *args: Any, **kwargs: Any) -> Node:
            node = graph.call_function(operator, args, kwargs)
            values, named = map_arg((args, kwargs), lambda given: given.meta["val"])
            with values[0].fake_mode:
                node.meta["val"] = operator(*values, **named)
            return node

        @functools.cache
        def wide(node: Any) -> Node:
            """Before any transpose, so that a gradient is cast once for both its products."""
            if node.target in _VIEWS:
                return call(_VIEWS[node.target], wide(node.args[0]), *node.args[1:], **node.kwargs)
            return call(_CAST, node, torch.float32)

        for node in [node for node in graph.nodes if node.target in _PRODUCTS]:
            if (result := node.meta["val"]).is_cpu and result.dtype in self._dtypes:
                with graph.inserting_before(node):
                    product = call(node.target, *map(wide, node.args), **node.kwargs)
                    node.replace_all_uses_with(call(_CAST, product, result.dtype))
                graph.erase_node(node)


def compiler_options(dtypes: list[torch.dtype]) -> dict[str, Any]:
    if torch.__version__ < "2.13":  # It would drop the rounding, so the kernels do the widening.
        return {}
    # Without the second it would drop each cast to 16 bits and back, and so compute in fp32.
    return {"post_grad_custom_pre_pass": _Widening(dtypes), "emulate_precision_casts": True}
