"""Counts the floating-point operations of matrix products, convolutions and attention.

It uses PyTorch's formulas, and adds some for the operators that PyTorch leaves out. All other
operators count nothing. The counts are used to balance a pipeline's stages, to compute the metric
`peak_flops_share`, and to estimate step times in the planner.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.utils.flop_counter import FlopCounterMode

# A formula is called with an operator's arguments, and with its result as the keyword `out_val`.
_Formula = Callable[..., int]


def flop_counter() -> "FlopCounterMode":
    """Returns a dispatch mode that adds up the FLOPs of the operators that run within it."""
    from torch.utils.flop_counter import FlopCounterMode

    return FlopCounterMode(display=False, custom_mapping=_extra_formulas())


def operator_flops(
    operator: Any, args: Sequence[object], kwargs: Mapping[str, object], result: object
) -> int:
    """Returns the FLOPs of one call of an operator overload, as `flop_counter` counts them."""
    from torch.utils.flop_counter import flop_registry

    packet = operator.overloadpacket
    formula = _extra_formulas().get(packet) or flop_registry.get(packet)
    if formula is None or not isinstance(args[0], Tensor):
        return 0
    inputs = {name: value for name, value in kwargs.items() if name != "out"}
    return formula(*args, **inputs, out_val=result)


def add_formula(operator: object, formula: _Formula) -> None:
    """Makes the counts include one of Oarlock's own operators."""
    vars(formula)["_get_raw"] = True
    _extra_formulas()[operator] = formula


@functools.cache
def _extra_formulas() -> dict[object, _Formula]:
    aten = torch.ops.aten
    formulas: dict[object, _Formula] = {
        aten.addmm_: _addmm_in_place,
        aten._grouped_mm: _grouped_mm,
        aten._scaled_dot_product_flash_attention_for_cpu: _cpu_attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: _cpu_attention_backward,
        aten.mkldnn_rnn_layer: _cpu_lstm,
        aten.mkldnn_rnn_layer_backward: _cpu_lstm_backward,
    }
    for formula in formulas.values():
        vars(formula)["_get_raw"] = True  # PyTorch then passes it tensors, and not their shapes.
    return formulas


def _addmm_in_place(_sum: Tensor, left: Tensor, right: Tensor, *_: object, **__: object) -> int:
    return 2 * left.numel() * right.shape[-1]


def _grouped_mm(left: Tensor, right: Tensor, *_: object, **__: object) -> int:
    return 2 * left.numel() * right.shape[-1]


def _attention_product(query: Tensor, key: Tensor, is_causal: bool) -> int:
    """Returns the FLOPs of the product of queries and keys. A causal mask saves half of them."""
    return (1 if is_causal else 2) * query.numel() * key.shape[-2]


def _cpu_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: object,
) -> int:
    return 2 * _attention_product(query, key, is_causal)


def _cpu_attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    **_: object,
) -> int:
    """Counts four products for the gradients, and one to compute the scores again."""
    return 5 * _attention_product(query, key, is_causal)


def _cpu_lstm(x: Tensor, weight_ih: Tensor, weight_hh: Tensor, *_: object, **__: object) -> int:
    tokens = math.prod(x.shape[:2])
    return 2 * tokens * (weight_ih.numel() + weight_hh.numel())


def _cpu_lstm_backward(
    x: Tensor, weight_ih: Tensor, weight_hh: Tensor, *_: object, **__: object
) -> int:
    return 2 * _cpu_lstm(x, weight_ih, weight_hh)
