"""Keyed forms of PyTorch's random functions, such as `torch.randn` and `Tensor.bernoulli_`.

The common ones transform hashed uniform values (`random.stateless`), and so can be compiled. The
rare ones call PyTorch's own function once for each row, with a generator that the row's key seeds.

PyTorch's function is left to do the draw if the caller has chosen its randomness, by passing a
`generator` or by calling `torch.manual_seed`.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.compat import interception
from oarlock.random import stateless
from oarlock.random.draws import DrawKeys, is_in_pass, key_draw, run_eagerly
from oarlock.random.keys import RngScope
from oarlock.random.seeds import seed_torch, snapshot_torch_generators

Function = Callable[..., Any]


class Sampler:
    """Makes the keyed values for one call of a random function."""

    def __init__(self, scope: RngScope, name: str) -> None:
        self._scope = scope
        self._name = name

    def keys(self, shape: Sequence[int], device: torch.device, like: Tensor | None) -> DrawKeys:
        """Returns the keys of a draw. `like` is the caller's own tensor of that shape, if any."""
        frame = self._scope.frame
        assert frame is not None
        if device != frame.sample_keys.device:
            return _key_draw_eagerly(self._scope, self._name, shape, True, like)
        return key_draw(self._scope, self._name, shape, False, like)

    def uniform(self, template: Tensor, like: Tensor | None = None) -> Tensor:
        """Returns values in (0, 1) for each element of `template`, in at least fp32."""
        draw = self.keys(template.shape, template.device, like)
        dtype = torch.float64 if template.dtype == torch.float64 else torch.float32
        return draw.place(stateless.uniform(draw.keys, draw.row_shape, dtype, draw.coordinates))

    def normal(self, template: Tensor, like: Tensor | None = None) -> Tensor:
        """Returns standard normal values for each element of `template`."""
        return stateless.normal_from_uniform(self.uniform(template, like))

    def integers(self, template: Tensor, low: int, high: int) -> Tensor:
        """Returns integers from `low` up to but not including `high`."""
        if low >= high:
            raise RuntimeError(f"{self._name} needs low < high, but got {low} and {high}.")
        draw = self.keys(template.shape, template.device, None)
        rows = stateless.integers(draw.keys, draw.row_shape, high - low, draw.coordinates)
        return draw.place(rows) + low


_key_draw_eagerly = run_eagerly(key_draw)

# Each function below takes a `Sampler`, and then the arguments of PyTorch's function. It returns
# None for a call that it does not cover.


def _fill(template: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
    template.copy_(values)
    return template.requires_grad_() if options.get("requires_grad") else template


def _empty(make: Function, args: Sequence[Any], options: dict[str, Any]) -> Tensor:
    return make(*args, **{**options, "requires_grad": False})


def _below_one(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Keeps uniform values below 1 when they are rounded to a 16-bit type."""
    return values.clamp(max=1 - torch.finfo(dtype).eps / 2) if dtype.itemsize < 4 else values


def _has_real_values(tensor: Tensor) -> bool:
    return not (tensor.is_complex() or tensor.is_meta)


def _factory(make: Function, is_normal: bool) -> Function:
    """Returns the keyed form of `rand` or `randn`, or of their `_like` forms."""

    def draw(sampler: Sampler, *args: Any, **options: Any) -> Tensor | None:
        template = _empty(make, args, options)
        if not (template.is_floating_point() and _has_real_values(template)):
            return None
        like = args[0] if make is torch.empty_like and args else None
        if is_normal:
            return _fill(template, sampler.normal(template, like), options)
        return _fill(template, _below_one(sampler.uniform(template, like), template.dtype), options)

    return draw


def _randint(sampler: Sampler, *args: Any, **options: Any) -> Tensor | None:
    given = list(args)
    size = options.pop("size") if "size" in options else given.pop()
    low, high = _bounds(given, options)
    options["dtype"] = options.get("dtype") or getattr(options.get("out"), "dtype", torch.int64)
    template = _empty(torch.empty, [size], options)
    if not _has_real_values(template):
        return None
    return _fill(template, sampler.integers(template, low, high), options)


def _randint_like(sampler: Sampler, input: Tensor, *args: Any, **options: Any) -> Tensor:
    low, high = _bounds(list(args), options)
    template = _empty(torch.empty_like, [input], options)
    return _fill(template, sampler.integers(template, low, high), options)


def _bounds(args: list[Any], options: dict[str, Any]) -> tuple[int, int]:
    """Takes `low` and `high` out of the arguments, of which `low` may be left out."""
    high = options.pop("high") if "high" in options else args.pop()
    low = args.pop() if args else options.pop("low", 0)
    return int(low), int(high)


def _random_(sampler: Sampler, tensor: Tensor, *args: Any, **options: Any) -> Tensor | None:
    bounds = [*args, *(options[name] for name in ("from", "to") if name in options)]
    if not bounds or bounds[-1] is None:
        return None
    return tensor.copy_(sampler.integers(tensor, *_bounds(bounds, {})))


def _randperm(sampler: Sampler, n: int, **options: Any) -> Tensor | None:
    options["dtype"] = options.get("dtype") or torch.int64
    template = _empty(torch.empty, [int(n)], options)
    if not _has_real_values(template):
        return None
    return _fill(template, sampler.integers(template, 0, 2**62).argsort(), options)


def _uniform_(sampler: Sampler, tensor: Tensor, *args: float, **options: float) -> Tensor:
    low = args[0] if args else options.get("from", 0.0)
    high = args[1] if len(args) > 1 else options.get("to", 1.0)
    return tensor.copy_(_below_one(sampler.uniform(tensor), tensor.dtype) * (high - low) + low)


def _normal_(sampler: Sampler, tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return tensor.copy_(sampler.normal(tensor) * std + mean)


def _log_normal_(sampler: Sampler, tensor: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return tensor.copy_((sampler.normal(tensor) * std + mean).exp())


def _exponential_(sampler: Sampler, tensor: Tensor, lambd: float = 1.0) -> Tensor:
    return tensor.copy_(sampler.uniform(tensor).log() / -lambd)


def _geometric_(sampler: Sampler, tensor: Tensor, p: float) -> Tensor:
    return tensor.copy_((sampler.uniform(tensor).log() / math.log1p(-p)).ceil())


def _cauchy_(sampler: Sampler, tensor: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return tensor.copy_(((sampler.uniform(tensor) - 0.5) * math.pi).tan() * sigma + median)


def _bernoulli_(sampler: Sampler, tensor: Tensor, p: float | Tensor = 0.5) -> Tensor | None:
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        return None
    return tensor.copy_(sampler.uniform(tensor) < p)


def _bernoulli(
    sampler: Sampler, input: Tensor, p: float | None = None, out: Tensor | None = None
) -> Tensor:
    result = torch.empty_like(input) if out is None else out.resize_as_(input)
    return result.copy_(sampler.uniform(input, input) < (input if p is None else p))


def _normal(
    sampler: Sampler, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any
) -> Tensor | None:
    tensors = [value.detach() for value in (mean, std) if isinstance(value, Tensor)]
    if tensors and size is None:
        size = torch.broadcast_tensors(*tensors)[0].shape
        options = {"dtype": tensors[0].dtype, "device": tensors[0].device, **options}
    template = _empty(torch.empty, [size], options)
    if not _has_real_values(template):
        return None
    return _fill(template, (sampler.normal(template) * std + mean).detach(), options)


def _multinomial(
    sampler: Sampler,
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    out: Tensor | None = None,
) -> Tensor | None:
    if out is not None or input.ndim not in (1, 2):
        return None
    weights = input.detach().to(torch.promote_types(input.dtype, torch.float32))
    interception.assert_on_device(
        (weights.amin(-1) >= 0).all() & (weights.sum(-1) > 0).all(),
        "multinomial needs weights that are not negative or NaN, and not all zero",
    )
    if not replacement:
        # Each category waits for an exponential time at its own rate, and the earliest ones win.
        return (weights / -sampler.uniform(weights, weights).log()).topk(num_samples).indices
    bounds = weights.cumsum(-1)
    points = sampler.uniform(weights.new_empty(*weights.shape[:-1], num_samples))
    return torch.searchsorted(bounds, (points * bounds[..., -1:]).contiguous())


def _rrelu(
    sampler: Sampler,
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor | None:
    if not training:
        return None
    slopes = sampler.uniform(input, input) * (upper - lower) + lower
    factors = torch.where(input > 0, 1, slopes.to(input.dtype))
    return input.mul_(factors) if inplace else input * factors


FUNCTIONS: dict[str, Function] = {
    "rand": _factory(torch.empty, is_normal=False),
    "randn": _factory(torch.empty, is_normal=True),
    "rand_like": _factory(torch.empty_like, is_normal=False),
    "randn_like": _factory(torch.empty_like, is_normal=True),
    "randint": _randint,
    "randint_like": _randint_like,
    "randperm": _randperm,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
}
"""The hashed forms of functions of `torch`."""

FUNCTIONAL: dict[str, Function] = {"rrelu": _rrelu}
"""The hashed forms of functions of `torch.nn.functional`."""

METHODS: dict[str, Function] = {
    "uniform_": _uniform_,
    "normal_": _normal_,
    "log_normal_": _log_normal_,
    "exponential_": _exponential_,
    "geometric_": _geometric_,
    "cauchy_": _cauchy_,
    "random_": _random_,
    "bernoulli_": _bernoulli_,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
}
"""The hashed forms of methods of `Tensor`."""


def _is_ours_to_draw(scope: RngScope, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Returns whether a call of a random function is to be keyed."""
    if not is_in_pass(scope) or kwargs.get("generator") is not None:
        return False
    for tensor in args:
        if isinstance(tensor, Tensor):
            is_dense = tensor.layout == torch.strided and not tensor.is_nested
            if not (is_dense and _has_real_values(tensor)):
                return False
    if torch.compiler.is_compiling():
        return True
    if any(isinstance(arg, Tensor) and compat.local_tensor(arg) is not arg for arg in args):
        return False
    is_seeded_by_caller = torch.default_generator.initial_seed() != scope.batch_seed
    return not is_seeded_by_caller and not interception.is_in_function_transform()


def hashed(original: Function, keyed: Function, name: str, scope: RngScope) -> Function:
    """Returns a stand-in for a random function, given its hashed form."""
    sampler = Sampler(scope, name)

    def draw(*args: Any, **kwargs: Any) -> Any:
        if _is_ours_to_draw(scope, args, kwargs):
            options = {key: value for key, value in kwargs.items() if key != "generator"}
            result = keyed(sampler, *args, **options)
            if result is not None:
                return result
        return original(*args, **kwargs)

    draw.__name__ = name
    return draw


def seeded_by_row(original: Function, name: str, scope: RngScope) -> Function:
    """Returns a stand-in for a function that draws for each element of its tensor arguments."""
    signature = inspect.signature(original) if inspect.isfunction(original) else None

    @run_eagerly
    def draw(*args: Any, **kwargs: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not tensors or not _is_ours_to_draw(scope, args, kwargs):
            return original(*args, **kwargs)
        if signature and not signature.bind(*args, **kwargs).arguments.get("training"):
            return original(*args, **kwargs)
        shape = torch.broadcast_tensors(*tensors)[0].shape
        keys, dim, _, _ = key_draw(scope, name, shape, True, tensors[0], may_be_split=False)

        def row_of(arg: Any, row: int) -> Any:
            if dim is None or not isinstance(arg, Tensor):
                return arg
            return arg.expand(shape).narrow(dim, row, 1).clone()

        device = tensors[0].device
        restore_generators = snapshot_torch_generators(device)
        rows = []
        for row, key in enumerate(keys.tolist()):
            seed_torch(key % 2**32, device)
            rows.append(original(*(row_of(arg, row) for arg in args), **kwargs))
        restore_generators()
        if not rows:
            return original(*args, **kwargs)
        return rows[0] if dim is None else torch.cat(rows, dim)

    return draw
