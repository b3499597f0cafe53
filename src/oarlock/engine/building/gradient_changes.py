"""Calls the `change_gradients` function of the settings, with whole gradients on every rank."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.model import ParallelModel
from oarlock.errors import InputError
from oarlock.optim.whole_tensors import ParameterCensus, WholeGradients, WholeWeights
from oarlock.random.context import Context
from oarlock.settings import TypeBlock
from oarlock.settings.blocks import Signature


def is_gradient_function(block: TypeBlock) -> bool:
    """Returns whether a block names the function itself, and not a class or a factory for one."""
    if not block.is_factory() or inspect.isclass(block.target()):
        return False
    return bool(set(Signature(block.target()).required()) - block.arguments.keys())


class GradientChanger:
    """Wraps the user's function. All ranks construct it and call it together.

    Attributes:
        function: The function or the object that the block has built.
    """

    def __init__(
        self, block: TypeBlock, facts: Mapping[str, Any], model: ParallelModel, mesh: Mesh
    ) -> None:
        self.function: Callable[..., object]
        with mesh.sync_errors():
            if is_gradient_function(block):
                self.function = functools.partial(block.target(), **block.resolve_arguments(facts))
            else:
                self.function = block.build_function(1, facts)
        self._wanted = Signature(getattr(self.function, "forward", self.function)).parameters
        names = [name for name in model.parameter_sizes if name not in model.tables.entries]
        self._census = ParameterCensus(model.parameters, names, mesh)

    def __call__(self, context: Context) -> None:
        """Lets the function change the gradients of one update."""
        gradients = WholeGradients(self._census)
        offered = {"weights": WholeWeights(self._census), "context": context}
        result = self.function(gradients, **{n: v for n, v in offered.items() if n in self._wanted})
        if isinstance(result, Mapping) and result is not gradients:
            gradients.update(result)
        elif result is not None and result is not gradients:
            raise InputError(
                "change_gradients: it should change `gradients`, or return new ones by name, but "
                f"it returned a {type(result).__name__}."
            )
        gradients.write_back()
