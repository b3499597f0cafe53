"""Sums the gradients of ranks that hold the same parameters, a bucket at a time.

Unlike DDP's, the buckets never change, so a resumed run adds in the same order as an unbroken
one; and any rank may leave any parameter unused. `overlap.py` decides which sums start early.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.errors import OarlockError
from oarlock.rank_waits import waits_for_ranks

BUCKET_BYTES = 24 << 20


class GradientBucket:
    """Gradients that lie in one flat tensor, and are summed by one all-reduce."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], group: dist.ProcessGroup, is_async: bool
    ) -> None:
        self.names = frozenset(parameters)
        self.is_async = is_async
        self.is_started = False
        self.on_gradient: Callable[[str], None] | None = None
        """Is called with a parameter's name whenever a backward pass has reached it."""
        self._parameters = parameters
        self._group = group
        self._work: dist.Work | None = None
        mine = [compat.local_tensor(parameter) for parameter in parameters.values()]
        sizes = [tensor.numel() for tensor in mine]
        self.flat = torch.zeros(sum(sizes), dtype=mine[0].dtype, device=mine[0].device)
        self._views = {}
        for (name, parameter), tensor, part in zip(
            parameters.items(), mine, self.flat.split(sizes), strict=True
        ):
            # Fused optimizers need a gradient with its parameter's strides, such as channels-last.
            view = part.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
            self._views[name] = (
                view if tensor is parameter else compat.dtensor_like(parameter, view)
            )

    def watch(self, hooks: contextlib.ExitStack) -> None:
        """Moves each gradient into the bucket as it arrives, until `hooks` is closed."""
        for name, parameter in self._parameters.items():
            hook = functools.partial(self._arrived, name)
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def _arrived(self, name: str, parameter: Tensor) -> None:
        if self.is_started:
            raise late_gradient_error(name)
        if parameter.grad is not None:
            _move_gradient(parameter, self._views[name])
        if self.on_gradient:
            self.on_gradient(name)

    def start(self) -> None:
        """Starts this step's sum, unless it has been started."""
        if self.is_started:
            return
        for name, view in self._views.items():
            _move_gradient(self._parameters[name], view)
        self._work = dist.all_reduce(self.flat, group=self._group, async_op=self.is_async)
        self.is_started = True

    @waits_for_ranks
    def wait(self) -> None:
        """Waits for the sum. On a GPU this orders streams, and the host goes on."""
        if self._work is not None:
            self._work.wait()
        self._work = None
        self.is_started = False


def late_gradient_error(name: str) -> OarlockError:
    return OarlockError(
        f"{name} got another gradient after its sum over the ranks had started. If the model "
        "calls torch.utils.checkpoint, pass use_reentrant=False. In a pipeline, use a parameter "
        "only in a module that holds it, or pass it to the module as an argument."
    )


def _cut_into_buckets(parameters: Mapping[str, nn.Parameter]) -> list[dict[str, nn.Parameter]]:
    """In reverse order of definition, which is about the order in which gradients arrive."""
    runs: list[dict[str, nn.Parameter]] = []
    size = 0
    dtype = None
    for name, parameter in reversed(list(parameters.items())):
        weight = compat.local_tensor(parameter).nbytes
        if parameter.dtype != dtype or size + weight > BUCKET_BYTES:
            runs.append({})
            size = 0
            dtype = parameter.dtype
        runs[-1][name] = parameter
        size += weight
    return runs


class GradientReducer:
    """The buckets of all the parameters that one group of ranks sums."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        group: dist.ProcessGroup,
        watch: bool,
        is_async: bool,
    ) -> None:
        """Without `watch`, the gradients come from another sum, and this one follows it."""
        self._buckets = [
            GradientBucket(run, group, is_async) for run in _cut_into_buckets(parameters)
        ]
        self.watched = self._buckets if watch else []
        self._hooks = contextlib.ExitStack()
        for bucket in self.watched:
            bucket.watch(self._hooks)

    def close(self) -> None:
        self._hooks.close()

    def finish(self) -> None:
        """Starts the sums that are left, in a fixed order, and waits for all."""
        for bucket in self._buckets:
            bucket.start()
        for bucket in self._buckets:
            bucket.wait()


def _move_gradient(parameter: Tensor, view: Tensor) -> None:
    """Once it is in the bucket, later passes add to it in place."""
    if parameter.grad is None:
        compat.local_tensor(view).zero_()
    elif parameter.grad is not view:
        compat.local_tensor(view).copy_(compat.local_tensor(parameter.grad))
    parameter.grad = view
