"""Lets a recomputation reuse the results of the costly operators, and repeat only the cheap ones.

PyTorch's own selective checkpointing raises an error if a result that it has kept is changed in
place, as `out += residual` does. Here such a result is computed again.
"""

from typing import Any, NamedTuple

from torch import Tensor

from oarlock import compat
from oarlock.compat import subclasses

# Batched products are left out, because those of attention grow with the square of the length.
_COSTLY = frozenset(
    {
        *("aten::mm", "aten::addmm", "aten::_grouped_mm", "aten::_scaled_mm", "aten::convolution"),
        "aten::_scaled_dot_product_flash_attention",
        "aten::_scaled_dot_product_flash_attention_for_cpu",
        "aten::_scaled_dot_product_efficient_attention",
        "aten::_scaled_dot_product_cudnn_attention",
        "oarlock::attention_with_dropout",
    }
)


class _Kept(NamedTuple):
    """A call's result, with the versions that its tensors had then."""

    call: tuple[object, ...]
    result: Any
    versions: list[int]


def _describe(operator: Any, args: tuple[Any, ...]) -> tuple[object, ...]:
    return operator, *(arg.shape for arg in args if isinstance(arg, Tensor))


def _versions(result: Any) -> list[int]:
    return [compat.version_of(x) for x in compat.tree_leaves(result) if isinstance(x, Tensor)]


class _KeepResults(compat.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kept: list[_Kept] = []
        self.is_open = True

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        if self.is_open and operator.name() in _COSTLY:
            aliases = compat.tree_map(subclasses.alias_with_version, result)
            self.kept.append(_Kept(_describe(operator, args), aliases, _versions(aliases)))
        return result


class _ReuseResults(compat.TorchDispatchMode):
    def __init__(self, first_run: _KeepResults) -> None:
        super().__init__()
        self._first_run = first_run
        self._kept = first_run.kept

    def __enter__(self) -> "_ReuseResults":
        # The first run may not be over, if it takes a gradient itself. What it computed from here
        # on would be out of step with the next recomputation.
        self._first_run.is_open = False
        return super().__enter__()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._kept and operator.name() in _COSTLY:
            call, result, versions = self._kept.pop(0)
            if call != _describe(operator, args):  # The second run has taken another path.
                self._kept.clear()
            elif _versions(result) == versions:
                return result
        return operator(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        self._kept.clear()
        super().__exit__(*error)


def keep_costly_results() -> tuple[_KeepResults, _ReuseResults]:
    """Returns the two contexts for the `context_fn` of `torch.utils.checkpoint.checkpoint`."""
    first_run = _KeepResults()
    return first_run, _ReuseResults(first_run)
