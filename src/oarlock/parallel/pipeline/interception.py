"""Sees what the model's `forward` does outside its links: it calls links, and it runs operations.

Nothing is watched within a link, so a block runs at its usual speed and can be compiled.
"""

import contextlib
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oarlock import compat
from oarlock.compat import interception
from oarlock.parallel.effects import LastingRoots, Roots, context_variables
from oarlock.parallel.pipeline.stand_ins import function_name
from oarlock.parallel.pipeline.tape import Tape
from oarlock.parallel.weight_proxy import METADATA

FIXED = METADATA - {"stride", "is_contiguous", "is_leaf", "grad_fn", "_base", "_version"}
"""What a stand-in answers just as the real tensor would. Reading it needs no record."""

# Keyed draws do not get to these functions. A draw that does could differ between the stages, so
# its result is treated as learned.
_DRAWS = frozenset(
    {
        *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
        *("bernoulli", "binomial", "multinomial", "normal", "poisson", "gumbel_softmax", "rrelu"),
        *("bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "normal_"),
        *("random_", "uniform_", "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"),
    }
)
_NOT_CALLERS = (
    *("torch.", "oarlock.check.", "oarlock.compat", "oarlock.engine."),
    *("oarlock.parallel.", "oarlock.random."),
)

_running = threading.local()


class ModelMap:
    """The parts of a model that a pass has to know. Make it while the model is still whole.

    Attributes:
        modules: Every module, by its path.
        links: The links, by their paths.
        roots: The containers that each link may change.
    """

    def __init__(self, model: nn.Module, links: list[str]) -> None:
        self.modules = dict(model.named_modules())
        self.links = {path: model.get_submodule(path) for path in links}
        self.roots = LastingRoots(model, links)


class Call(NamedTuple):
    """A call of a link or of an operation, which has not been made yet."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        """Makes the call."""
        return self.function(*self.args, **self.kwargs)

    @property
    def roots(self) -> dict[str, object]:
        """The arguments, as roots for `effects`."""
        return {"args": self.args, "kwargs": self.kwargs}

    def tensors(self) -> Iterator[Tensor]:
        """Yields the tensors among the arguments, and in their tuples, lists and dicts."""
        return tensors_in((self.args, self.kwargs))


def tensors_in(items: Iterable[Any]) -> Iterator[Tensor]:
    """Yields the tensors among some items, and in their tuples, lists, dicts and dataclasses."""
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, tuple | list):
            yield from tensors_in(item)
        elif isinstance(item, dict):
            yield from tensors_in(item.values())
        elif isinstance(item, slice):
            yield from tensors_in((item.start, item.stop, item.step))
        elif hasattr(type(item), "__dataclass_fields__"):
            yield from tensors_in(getattr(item, "__dict__", {}).values())


class Interceptor(TorchFunctionMode):
    """Passes one `forward`'s calls of links, and operations on learned tensors, to a subclass.

    Attributes:
        tape: Says which tensors are learned.
        latest_call: Names the latest call of a link, as "blocks.3" or "embed, call 2". It is empty
            before the first.
        previous_call: Names the call before that one.
        watches_operations: A subclass may turn it off for the rest of the pass, to save time.
    """

    def __init__(self, model: ModelMap, tape: Tape) -> None:
        super().__init__()
        self.tape = tape
        self.latest_call = ""
        self.previous_call = ""
        self.watches_operations = True
        self._model = model
        self._call_counts: Counter[str] = Counter()
        self._is_in_call = False
        self._is_on_stack = False

    def call_link(self, call: Call) -> Any:
        """Returns the result of a call of a link, including the link's hooks."""
        raise NotImplementedError

    def call_operation(self, call: Call) -> Any:
        """Returns the result of an operation on a learned tensor."""
        raise NotImplementedError

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Wraps the call of the model's `forward`."""
        with contextlib.ExitStack() as undo:
            for path, module in self._model.links.items():
                around = functools.partial(self._around_link, path)
                undo.callback(interception.wrap_module_call(module, around))
            undo.enter_context(interception.wrap_custom_functions(self._around_custom_function))
            undo.callback(setattr, _running, "interceptor", None)
            _running.interceptor = self
            undo.callback(self._set_on_stack, False)
            self._set_on_stack(True)
            yield

    def record_link(self, call: Call) -> Any:
        """Makes a call of a link, and records it."""
        local = call.roots | context_variables()
        lasting = self._model.roots.of(call.name)
        return self.tape.record(call.name, self.latest_call, call.run, local, lasting)

    def replay_link(self, call: Call) -> Any:
        """Replays a call of a link."""
        roots: Roots = {**call.roots, **context_variables(), **self._model.roots.of(call.name)}
        return self.tape.replay(call.name, roots)

    def record_operation(self, call: Call) -> Any:
        """Runs an operation, and records it."""
        origin = f"{_calling_line()} after {self.latest_call or 'the start'}"
        return self.tape.record(call.name, origin, call.run, call.roots, {})

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._is_in_call or not self.watches_operations:
            return function(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling():
            return _call_eagerly(self._on_function, function, args, kwargs or {})
        return self._on_function(function, args, kwargs or {})

    def _on_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(function_name(function), function, args, kwargs)
        if call.name in FIXED or not self.is_learned(call):
            return call.run()
        self._is_in_call = True
        try:
            return self.call_operation(call)
        finally:
            self._is_in_call = False

    def is_learned(self, call: Call) -> bool:
        """Returns whether an operation's result depends on a weight, or on the rank's generator."""
        return call.name in _DRAWS or any(map(self.tape.is_learned, call.tensors()))

    def _around_link(self, path: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_in_call:
            return function(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return _call_eagerly(self._on_link, Call(path, function, args, kwargs))
        return self._on_link(Call(path, function, args, kwargs))

    def _on_link(self, call: Call) -> Any:
        if not self._is_this_thread():
            return call.run()
        self._call_counts[call.name] += 1
        self.previous_call = self.latest_call
        self.latest_call = name_of_call(call.name, self._call_counts[call.name])
        with self._suspended():
            return self.call_link(call)

    def _around_custom_function(self, cls: type, apply: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Makes an `autograd.Function` one operation, because it rewires its outputs' gradients."""
        if not self.is_watching():
            return apply(*args, **kwargs)
        call = Call(cls.__name__, apply, args, kwargs)
        with self._suspended():
            if self.is_learned(call):
                return self.call_operation(call)
        return call.run()

    def is_watching(self) -> bool:
        """Returns whether the caller is `forward` itself, and its operations are being watched."""
        return self.watches_operations and not self._is_in_call and self._is_this_thread()

    def _is_this_thread(self) -> bool:
        return getattr(_running, "interceptor", None) is self

    @contextlib.contextmanager
    def _suspended(self) -> Iterator[None]:
        """Watches nothing within a block. The mode leaves the stack, unless another is above it."""
        is_on_top = interception.current_function_mode() is self
        if is_on_top:
            self._set_on_stack(False)
        self._is_in_call = True
        try:
            yield
        finally:
            self._is_in_call = False
            if is_on_top and self.watches_operations:
                self._set_on_stack(True)

    def _set_on_stack(self, is_on: bool) -> None:
        if is_on and not self._is_on_stack:
            self.__enter__()
        elif self._is_on_stack and not is_on:
            self.__exit__(None, None, None)
        self._is_on_stack = is_on


@compat.disable_dynamo
def _call_eagerly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def name_of_call(path: str, count: int) -> str:
    """Returns the name of a link's first call in a pass, or of a later one."""
    return path if count == 1 else f"{path}, call {count}"


def call_as_one_operation(
    name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Calls a function. If `forward` is doing that in a pipeline, only one stage makes the call."""
    interceptor: Interceptor | None = getattr(_running, "interceptor", None)
    if interceptor is None or not interceptor.is_watching():
        return function(*args, **kwargs)
    with interceptor._suspended():
        return interceptor.call_operation(Call(name, function, args, dict(kwargs)))


def _calling_line() -> str:
    """Returns the name of the model's file, and the line there, that has led to an operation."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
