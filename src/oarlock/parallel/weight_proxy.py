"""The tensor that a sharded model shows in place of a weight, while the weight's unit is idle.

A proxy has the shape of the whole weight, and no memory. Asking for its shape, dtype or device
costs nothing. Any other use of it gathers the weight, and then works on that.
"""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from oarlock import compat
from oarlock.compat import fsdp as fsdp_compat

# The attributes and methods of a tensor that need none of its values.
METADATA = frozenset(
    {
        *("shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"),
        *("dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "is_complex"),
        *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu"),
        *("layout", "stride", "is_contiguous", "is_sparse", "is_nested", "is_quantized"),
        *("is_leaf", "grad_fn", "_base", "_version", "is_inference", "__hash__"),
    }
)
FACTORIES = frozenset({"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"})


class WeightSource(Protocol):
    """The sharded weight that a proxy stands for."""

    @property
    def shard(self) -> nn.Parameter:
        """The parameter that the optimizer updates."""

    def resolve(self) -> Tensor:
        """Returns the tensor that a use of the proxy is to work on."""

    def set_requires_grad(self, requires_grad: bool) -> None:
        """Freezes or thaws the weight."""


class WeightProxy(nn.Parameter):
    """Stands for a sharded weight, and gathers it when it is used."""

    _source: WeightSource

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _call_function(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # `torch.func` transforms and `autograd.Function` go round `__torch_function__`. Autograd
        # has then recorded the proxy itself, so `_pass_gradient_on` will get the gradient.
        def values_of(item: Any) -> Any:
            return _resolve(item).detach().to(item.dtype) if isinstance(item, cls) else item

        args, kwargs = compat.tree_map(values_of, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # A weight that another axis splits is a DTensor even when it is gathered.
        if name in ("to_local", "_local_tensor", "full_tensor"):
            return getattr(_resolve(self), name)
        raise AttributeError(f"'Parameter' object has no attribute '{name}'")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded parameter of shape {list(self.shape)}"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(_resolve(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _resolve(self).__reduce_ex__(protocol)

    @property
    def data(self) -> Tensor:
        """The weight's values, outside autograd."""
        return _resolve(self).data

    @data.setter
    def data(self, values: Tensor) -> None:
        _resolve(self).data = values


def make_proxy(source: WeightSource, original: nn.Parameter, device: torch.device) -> WeightProxy:
    """Returns a proxy for a weight that has just been sharded.

    The proxy is the very object that the model had before, if possible. So whoever has kept that
    object, for example in a list of weights to penalise, goes on to use the trained weight.
    """
    proxy = fsdp_compat.make_placeholder(WeightProxy, source.shard, device)
    with fsdp_compat.without_subclass_functions():
        if type(original) is nn.Parameter:
            with contextlib.suppress(RuntimeError):  # PyTorch's own code may refer to it.
                fsdp_compat.take_over(original, proxy)
                proxy = original
        if proxy.requires_grad:
            proxy.register_post_accumulate_grad_hook(_pass_gradient_on)
    proxy._source = source
    return proxy


def _resolve(item: Any) -> Any:
    return item._source.resolve() if isinstance(item, WeightProxy) else item


@compat.disable_dynamo
def _call_function(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls a PyTorch function, or gets or sets an attribute, with the proxies resolved."""
    name = getattr(function, "__name__", "")
    accessor = name if name in ("__get__", "__set__") else None
    if accessor:
        name = function.__self__.__name__  # type: ignore[attr-defined]
    proxy = args[0] if args and isinstance(args[0], WeightProxy) else None

    if proxy is not None and name in FACTORIES:
        return function(torch.empty(0, dtype=proxy.dtype, device=proxy.device), *args[1:], **kwargs)
    if proxy is not None and name in ("grad", "requires_grad", "requires_grad_"):
        result = function(proxy._source.shard, *args[1:], **kwargs)
        if name != "grad" and accessor != "__get__":
            proxy._source.set_requires_grad(proxy._source.shard.requires_grad)
        return result if accessor else proxy
    has_proxies = any(isinstance(leaf, WeightProxy) for leaf in compat.tree_leaves((args, kwargs)))
    if name in METADATA or not has_proxies:  # In the second case, `__torch_dispatch__` finds them.
        with fsdp_compat.without_subclass_functions():
            return function(*args, **kwargs)
    args, kwargs = compat.tree_map(_resolve, (args, kwargs))
    return function(*args, **kwargs)


def _pass_gradient_on(proxy: Tensor) -> None:
    """Moves a gradient that autograd has given to a proxy to the gathered weight."""
    with fsdp_compat.without_subclass_functions():
        gradient = proxy.grad
        proxy.grad = None
    if gradient is not None:
        weight = _resolve(proxy)
        weight.backward(gradient.to(weight.dtype))
