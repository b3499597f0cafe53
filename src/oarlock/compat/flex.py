"""What FlexAttention needs of the compiler's private settings."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def constant_when_compiled(function: Function) -> Function:
    """This is `torch.compiler.assume_constant_result`, which would import the compiler at once."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def compiling_both_passes() -> contextlib.AbstractContextManager[Any]:
    """A backward kernel that cannot be built then fails early, while there is another way."""
    from torch._functorch import config

    return config.patch(force_non_lazy_backward_lowering=True)
