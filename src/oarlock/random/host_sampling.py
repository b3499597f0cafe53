"""Keyed forms of the random functions of Python and NumPy, which models also call.

Layer drop often compares `random.random()` with a rate, and wav2vec2 calls `np.random.choice` in a
loop over the samples. Each stand-in calls the same method of a private generator, which the key of
the draw seeds.
"""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from oarlock.patching import Patch
from oarlock.random.draws import is_in_pass, key_draw, run_eagerly
from oarlock.random.keys import RngScope

_PYTHON_FUNCTIONS = (
    *("random", "uniform", "randint", "randrange", "choice", "choices", "sample", "shuffle"),
    *("gauss", "normalvariate", "betavariate", "expovariate", "gammavariate", "lognormvariate"),
)
# For each function of NumPy, the position of its argument `size`, or None if it has none.
_SIZE_POSITIONS = {
    **dict.fromkeys(("rand", "randn", "permutation", "shuffle")),
    **dict.fromkeys(("random", "random_sample", "standard_normal"), 0),
    **dict.fromkeys(("choice", "poisson", "exponential", "geometric", "dirichlet"), 1),
    **dict.fromkeys(("uniform", "normal", "randint", "beta", "binomial", "gamma"), 2),
    **dict.fromkeys(("lognormal", "laplace", "gumbel", "multinomial"), 2),
}
# The arrays that these take describe one distribution, and are not broadcast over the result.
_TAKE_ARRAYS = ("choice", "dirichlet", "multinomial")


class HostSampling:
    """Makes the stand-ins for `random` and `numpy.random`.

    A caller that seeds one of those modules has chosen its randomness, so for the rest of that pass
    the module's own functions draw.
    """

    def __init__(self, scope: RngScope) -> None:
        self._scope = scope
        self._python = random.Random()
        self._numpy = np.random.RandomState(0)
        self._seeded_in_frame: dict[object, object] = {}

    def patches(self) -> list[Patch]:
        """Returns a patch for each function."""
        return [
            *(self._patch(random, name, self._draw_in_python) for name in _PYTHON_FUNCTIONS),
            *(self._patch(np.random, name, self._draw_in_numpy) for name in _SIZE_POSITIONS),
            self._patch_seed(random),
            self._patch_seed(np.random),
        ]

    def _patch(self, owner: object, name: str, keyed: Callable[..., Any]) -> Patch:
        original = getattr(owner, name)
        scope = self._scope

        @run_eagerly
        def draw(*args: Any, **kwargs: Any) -> Any:
            if not is_in_pass(scope) or self._seeded_in_frame.get(owner) is scope.frame:
                return original(*args, **kwargs)
            return keyed(name, list(args), kwargs)

        return Patch(owner, name, draw)

    def _patch_seed(self, owner: Any) -> Patch:
        original = owner.seed

        @run_eagerly
        def seed(*args: Any, **kwargs: Any) -> None:
            self._seeded_in_frame[owner] = self._scope.frame
            original(*args, **kwargs)

        return Patch(owner, "seed", seed)

    def _seeds(self, name: str, shape: tuple[int, ...]) -> tuple[list[int], int | None]:
        """Returns a seed for each row of a draw, and the dimension of the rows."""
        name = f"{name} at {_calling_lines()}"
        draw = key_draw(self._scope, name, shape, on_host=True, may_be_split=False)
        return [key % 2**32 for key in draw.keys.tolist()], draw.dim

    def _draw_in_python(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        (seed,), _ = self._seeds(f"random.{name}", ())
        self._python.seed(seed)
        return getattr(self._python, name)(*args, **kwargs)

    def _draw_in_numpy(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        method = getattr(self._numpy, name)
        shape = _shape_of_result(name, args, kwargs)
        seeds, dim = self._seeds(f"numpy.random.{name}", shape)
        if dim is None or not seeds:
            self._numpy.seed(seeds[0] if seeds else 0)
            return method(*args, **kwargs)

        row_shape = (*shape[:dim], 1, *shape[dim + 1 :])
        position = _SIZE_POSITIONS[name]
        if position is None:
            args = list(row_shape)
        elif position < len(args):
            args[position] = row_shape
        else:
            kwargs = {**kwargs, "size": row_shape}
        rows = []
        for seed in seeds:
            self._numpy.seed(seed)
            rows.append(method(*args, **kwargs))
        return np.concatenate(rows, dim)


def _shape_of_result(name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """Returns the shape that NumPy is asked for, or `()` if the draw cannot be made row by row."""
    if name in ("rand", "randn"):
        return tuple(args)
    position = _SIZE_POSITIONS[name]
    if position is None:
        return ()
    size = args[position] if position < len(args) else kwargs.get("size")
    parameters = [*args[:position], *(value for key, value in kwargs.items() if key != "size")]
    is_broadcast = name not in _TAKE_ARRAYS and any(np.ndim(value) for value in parameters)
    replaces = name != "choice" or (args[2] if len(args) > 2 else kwargs.get("replace", True))
    if size is None or is_broadcast or not replaces:
        return ()
    return tuple(np.atleast_1d(size).tolist())


def _calling_lines() -> list[int]:
    """Returns the numbers of the line that draws, and of the line that called its function.

    They tell two loops over the samples apart. They do not go into the keys.
    """
    frame: Any = sys._getframe(1)
    lines: list[int] = []
    while frame is not None and len(lines) < 2:
        is_engine = frame.f_globals.get("__name__", "").startswith(("torch.", "oarlock."))
        if is_engine and lines:
            break
        if not is_engine:
            lines.append(frame.f_lineno)
        frame = frame.f_back
    return lines
