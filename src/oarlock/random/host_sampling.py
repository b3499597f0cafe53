"""Keyed forms of the random functions of Python and NumPy, which models also call.

Layer drop often compares `random.random()` with a rate, and wav2vec2 calls `np.random.choice` in a
loop over the samples. Each stand-in calls the same method of a private generator, which the key of
the draw seeds.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.patching import Patch
from oarlock.random.draws import active, eager_stand_in, is_in_pass, is_seeded, seed_draw

Function = Callable[..., Any]

_PYTHON_FUNCTIONS = sorted(
    set(random.__all__) - {"Random", "SystemRandom", "seed", "getstate", "setstate"}
)
# For each function of NumPy, the position of its argument `size`, or None if it has none.
_SIZE_POSITIONS = {
    **dict.fromkeys(("rand", "randn", "permutation", "shuffle", "bytes")),
    **dict.fromkeys(("random", "random_sample", "ranf", "sample", "standard_normal"), 0),
    **dict.fromkeys(("standard_cauchy", "standard_exponential"), 0),
    **dict.fromkeys(("choice", "poisson", "exponential", "geometric", "dirichlet", "chisquare"), 1),
    **dict.fromkeys(("logseries", "pareto", "power", "rayleigh", "standard_gamma"), 1),
    **dict.fromkeys(("standard_t", "weibull", "zipf"), 1),
    **dict.fromkeys(("uniform", "normal", "randint", "beta", "binomial", "gamma", "f", "wald"), 2),
    **dict.fromkeys(("lognormal", "laplace", "gumbel", "multinomial", "logistic", "vonmises"), 2),
    **dict.fromkeys(("multivariate_normal", "negative_binomial", "noncentral_chisquare"), 2),
    **dict.fromkeys(("triangular", "hypergeometric", "noncentral_f"), 3),
}
# The arrays that these take describe one distribution, and are not broadcast over the result.
_TAKE_ARRAYS = ("choice", "dirichlet", "multinomial", "multivariate_normal")

_python = random.Random()
_numpy = np.random.RandomState(0)


def host_patches() -> list[Patch]:
    """Returns a patch for each random function of `random` and `numpy.random`."""
    return [
        *(_patch(random, name, _draw_in_python) for name in _PYTHON_FUNCTIONS),
        *(_patch(np.random, name, _draw_in_numpy) for name in _SIZE_POSITIONS),
    ]


def _is_keyed() -> bool:
    return active.keys_every_draw and is_in_pass()


def _patch(owner: object, name: str, draw: Function) -> Patch:
    original = getattr(owner, name)
    keyed = functools.partial(draw, original, name)
    return Patch(owner, name, eager_stand_in(original, keyed, _is_keyed))


def _draw_in_python(original: Function, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if is_seeded("random"):
        return original(*args, **kwargs)
    method = getattr(_python, name)
    shape = (max(kwargs.get("k", 1), 0),) if name == "choices" else ()
    draw = seed_draw(f"random.{name}", shape)
    if draw.dim is None:
        _python.seed(draw.seeds[0])
        return method(*args, **kwargs)
    chosen = []
    for seed, rows in zip(draw.seeds, draw.rows, strict=True):
        _python.seed(seed)
        chosen += method(*args, **{**kwargs, "k": len(rows)})
    return [chosen[index] for index in draw.order]


def _draw_in_numpy(original: Function, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if is_seeded("numpy"):
        return original(*args, **kwargs)
    method = getattr(_numpy, "random_sample" if name in ("ranf", "sample") else name)
    shape = _shape_of_result(name, args, kwargs)
    draw = seed_draw(f"numpy.random.{name}", shape)
    dim = draw.dim
    if dim is None:
        _numpy.seed(draw.seeds[0])
        return method(*args, **kwargs)

    def rows_of(value: Any, rows: Any) -> Any:
        if name in _TAKE_ARRAYS or not _is_array(value):
            return value
        return np.broadcast_to(value, shape).take(rows, dim)

    size = (*shape[:dim], draw.rows.shape[1], *shape[dim + 1 :])
    position = _SIZE_POSITIONS[name]
    parts = []
    for seed, rows in zip(draw.seeds, draw.rows, strict=True):
        _numpy.seed(seed)
        if position is None:
            parts.append(method(*size))
            continue
        parameters = [rows_of(value, rows) for value in args[:position]]
        options = {key: rows_of(value, rows) for key, value in kwargs.items() if key != "size"}
        if position < len(args):
            parts.append(method(*parameters, size, *args[position + 1 :], **options))
        else:
            parts.append(method(*parameters, size=size, **options))
    return np.concatenate(parts, dim).take(draw.order, dim)


def _is_array(value: Any) -> bool:
    return not isinstance(value, type | np.dtype) and np.ndim(value) > 0


def _shape_of_result(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """Returns the shape that NumPy is asked for, or `()` if the draw cannot be made in parts."""
    if name in ("rand", "randn"):
        return args
    position = _SIZE_POSITIONS[name]
    replaces = name != "choice" or (args[2] if len(args) > 2 else kwargs.get("replace", True))
    if position is None or not replaces:
        return ()
    size = args[position] if position < len(args) else kwargs.get("size")
    if size is not None:
        return tuple(np.atleast_1d(size).tolist())
    if name in _TAKE_ARRAYS:
        return ()
    arrays = filter(_is_array, (*args, *kwargs.values()))
    return np.broadcast_shapes(*map(np.shape, arrays))
