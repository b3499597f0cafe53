"""Keyed forms of PyTorch's random functions, such as `torch.randn` and `Tensor.bernoulli_`.

The common ones transform hashed uniform values (`random.stateless`), and so can be compiled. The
rare ones call PyTorch's own function once for each sample, with a generator that the key seeds.

PyTorch's function is left to do the draw if the caller has chosen its randomness, by passing a
`generator` or by calling `torch.manual_seed`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock import compat
from oarlock.compat import interception
from oarlock.random import stateless
from oarlock.random.draws import (
    DrawKeys,
    active,
    eager_stand_in,
    is_keyed,
    is_seeded,
    key_draw,
    seed_draw,
)
from oarlock.random.seeds import seed_torch, snapshot_torch_generators

Function = Callable[..., Any]


class Sampler:
    """Makes the keyed values for one call of a random function."""

    def __init__(self, name: str) -> None:
        self._name = name

    def keys(self, shape: Sequence[int], device: torch.device, like: Tensor | None) -> DrawKeys:
        """Returns the keys of a draw. `like` is the caller's own tensor of that shape, if any."""
        on_host = device != active.scope.frame.sample_keys.device
        if on_host and torch.compiler.is_dynamo_compiling():
            return _key_draw_eagerly(self._name, shape, on_host, like)
        return key_draw(self._name, shape, on_host, like)

    def uniform(self, template: Tensor, like: Tensor | None = None) -> Tensor:
        """Returns values in (0, 1) for each element of `template`, in at least fp32."""
        draw = self.keys(template.shape, template.device, like)
        dtype = torch.float64 if template.dtype == torch.float64 else torch.float32
        return draw.place(stateless.uniform(draw.keys, draw.row_shape, dtype))

    def normal(self, template: Tensor, like: Tensor | None = None) -> Tensor:
        """Returns standard normal values for each element of `template`."""
        return stateless.normal_from_uniform(self.uniform(template, like))

    def integers(self, template: Tensor, low: int, high: int) -> Tensor:
        """Returns integers from `low` up to but not including `high`."""
        if low >= high:
            raise RuntimeError(f"{self._name} needs low < high, but got {low} and {high}.")
        draw = self.keys(template.shape, template.device, None)
        words = draw.place(stateless.words(draw.keys, draw.row_shape))
        if high - low < 2**63:
            return words % (high - low) + low
        # Most words are in so wide a range, and the others are in it after a flip of the sign bit.
        return torch.where((words >= low) & (words <= high - 1), words, words ^ -(2**63))


_key_draw_eagerly = compat.disable_dynamo(key_draw)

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


def _with_zero_gradients(result: Tensor, *parameters: Any) -> Tensor:
    """Ties a draw to its parameters in the graph, as PyTorch does."""
    for parameter in parameters:
        if isinstance(parameter, Tensor) and parameter.requires_grad:
            result = result + parameter.flatten()[:0].sum().to(result.dtype)
    return result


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


def _random_(sampler: Sampler, tensor: Tensor, *args: Any, **options: Any) -> Tensor:
    bounds = [*args, *(options[name] for name in ("from", "to") if name in options)] or [None]
    if bounds[-1] is None:
        bounds[-1] = _largest_exact_integer(tensor.dtype) + 1
    return tensor.copy_(sampler.integers(tensor, *_bounds(bounds, {})))


def _largest_exact_integer(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps)
    return 1 if dtype == torch.bool else torch.iinfo(dtype).max


def _randperm(sampler: Sampler, n: int, **options: Any) -> Tensor | None:
    options["dtype"] = options.get("dtype") or getattr(options.get("out"), "dtype", torch.int64)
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


def _are_probabilities(p: float | Tensor) -> bool:
    """Checks a number. A tensor is checked on its device, which raises the error itself."""
    if not isinstance(p, Tensor):
        return 0 <= p <= 1
    interception.assert_on_device(((p >= 0) & (p <= 1)).all(), "bernoulli needs 0 <= p <= 1")
    return True


def _bernoulli_(sampler: Sampler, tensor: Tensor, p: float | Tensor = 0.5) -> Tensor | None:
    return tensor.copy_(sampler.uniform(tensor) < p) if _are_probabilities(p) else None


def _bernoulli(
    sampler: Sampler, input: Tensor, p: float | None = None, out: Tensor | None = None
) -> Tensor | None:
    probabilities = input if p is None else p
    if not _are_probabilities(probabilities):
        return None
    result = input.new_empty(input.shape) if out is None else out.resize_as_(input)
    return _with_zero_gradients(result.copy_(sampler.uniform(input, input) < probabilities), input)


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
    values = (sampler.normal(template) * std + mean).detach()
    return _with_zero_gradients(_fill(template, values, options), mean, std)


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

SEEDED_FUNCTIONS = {
    "poisson": 0,
    "binomial": 0,
    interception.GAMMA_SAMPLER: 0,
    interception.DIRICHLET_SAMPLER: 1,
}
"""The other functions of `torch`, each with the number of dimensions that one value takes."""


def _is_ours_to_draw(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Returns whether a call of a random function is to be keyed."""
    if not is_keyed() or kwargs.get("generator") is not None or is_seeded("torch"):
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
    return not interception.is_in_function_transform()


def hashed(original: Function, keyed: Function, name: str) -> Function:
    """Returns a stand-in for a random function, given its hashed form."""
    sampler = Sampler(name)

    @interception.run_uncompiled
    def draw(*args: Any, **kwargs: Any) -> Any:
        if _is_ours_to_draw(args, kwargs):
            options = {key: value for key, value in kwargs.items() if key != "generator"}
            result = keyed(sampler, *args, **options)
            if result is not None:
                return result
        return original(*args, **kwargs)

    draw.__name__ = name
    return draw


def seeded_by_sample(original: Function, name: str, event_ndim: int) -> Function:
    """Returns a stand-in for a function that draws for each element of its tensor arguments."""

    def keyed(*args: Any, **kwargs: Any) -> Any:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if not tensors or not _is_ours_to_draw(args, kwargs):
            return original(*args, **kwargs)
        shape = torch.broadcast_tensors(*tensors)[0].shape
        draw = seed_draw(name, shape[: len(shape) - event_ndim], tensors[0])
        dim = draw.dim
        device = tensors[0].device
        rows = torch.from_numpy(draw.rows).to(device, non_blocking=True)

        def part_of(arg: Any, part: int) -> Any:
            if dim is None or not isinstance(arg, Tensor):
                return arg
            return arg.expand(shape).index_select(dim, rows[part])

        restore_generators = snapshot_torch_generators(device)
        parts = []
        try:
            for part, seed in enumerate(draw.seeds):
                seed_torch(seed, device)
                parts.append(original(*(part_of(arg, part) for arg in args), **kwargs))
        finally:
            restore_generators()
        if dim is None:
            return parts[0]
        order = torch.from_numpy(draw.order).to(device, non_blocking=True)
        return torch.cat(parts, dim).index_select(dim, order)

    return eager_stand_in(original, keyed, is_keyed)
