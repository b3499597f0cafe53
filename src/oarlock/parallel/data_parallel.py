"""Data parallelism (`mesh.replicate`): ranks hold the same weights, and sum their gradients.

Each rank runs its own share of the batch. Its gradients are gathered into a few flat buckets, and
each bucket is summed over the ranks by one all-reduce. They are summed, and never averaged, because
the optimizer divides by the global count afterwards. The same buckets serve any other axis on which
ranks hold the same part of a parameter, such as the context axis.

This is not `DistributedDataParallel`, because DDP rebuilds its buckets after the first step. Here
the buckets never change, so a resumed run adds in the same order as an unbroken one. Also, any rank
may leave any parameter unused.

`gradients.GradientSync` decides which ranks sum which parameters, and `overlap.ReductionOverlap`
decides which sums start during the backward pass.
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
    """Gradients that lie in one flat tensor, and are summed by one all-reduce.

    Attributes:
        names: The names of the bucket's parameters.
        flat: The tensor that holds the gradients. Each `parameter.grad` becomes a view of it.
        is_async: Whether `start` returns before the all-reduce has finished.
        is_started: Whether this step's all-reduce has been started.
        on_gradient: A function that is called with a parameter's name whenever a backward pass
            has accumulated that parameter's gradient.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], group: dist.ProcessGroup, is_async: bool
    ) -> None:
        self.names = frozenset(parameters)
        self.is_async = is_async
        self.is_started = False
        self.on_gradient: Callable[[str], None] | None = None
        self._parameters = parameters
        self._group = group
        self._work: dist.Work | None = None
        shards = [compat.local_tensor(parameter) for parameter in parameters.values()]
        sizes = [shard.numel() for shard in shards]
        self.flat = torch.zeros(sum(sizes), dtype=shards[0].dtype, device=shards[0].device)
        self._views: dict[str, Tensor] = {}
        for name, shard, piece in zip(parameters, shards, self.flat.split(sizes), strict=True):
            # Fused optimizers need a gradient with its parameter's strides, such as channels-last.
            view = piece.as_strided(shard.shape, torch.empty_like(shard, device="meta").stride())
            if shard is not parameters[name]:
                view = compat.dtensor_like(parameters[name], view)
            self._views[name] = view

    def register_hooks(self, hooks: contextlib.ExitStack) -> None:
        """Has each gradient move into the bucket as it arrives, until `hooks` is closed."""
        for name, parameter in self._parameters.items():
            hook = functools.partial(self._gradient_hook, name)
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def _gradient_hook(self, name: str, parameter: Tensor) -> None:
        if self.is_started:
            raise late_gradient_error(name)
        if parameter.grad is not None:
            _move_gradient(parameter, self._views[name])
        if self.on_gradient:
            self.on_gradient(name)

    def start(self) -> None:
        """Starts this step's all-reduce, unless it has already been started."""
        if self.is_started:
            return
        for name, view in self._views.items():
            _move_gradient(self._parameters[name], view)
        self._work = dist.all_reduce(self.flat, group=self._group, async_op=self.is_async)
        self.is_started = True

    @waits_for_ranks
    def wait(self) -> None:
        """Waits for the all-reduce. On a GPU only the stream waits, and the host goes on."""
        if self._work is not None:
            self._work.wait()
        self._work = None
        self.is_started = False


class GradientReducer:
    """Sums the gradients of some parameters over one process group, a bucket at a time.

    Args:
        use_hooks: Whether the gradients come straight from autograd, so that hooks can move them
            into the buckets. It is false if they are the result of an earlier sum, such as FSDP's.
        is_async: Whether the all-reduces run in the background.

    Attributes:
        hooked_buckets: The buckets that hooks fill, whose sums may start during a backward pass.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        group: dist.ProcessGroup,
        use_hooks: bool,
        is_async: bool,
    ) -> None:
        self._buckets = [
            GradientBucket(members, group, is_async) for members in _assign_to_buckets(parameters)
        ]
        self.hooked_buckets = self._buckets if use_hooks else []
        self._hooks = contextlib.ExitStack()
        for bucket in self.hooked_buckets:
            bucket.register_hooks(self._hooks)

    def finish(self) -> None:
        """Starts the all-reduces that have not started, in a fixed order, and waits for all."""
        for bucket in self._buckets:
            bucket.start()
        for bucket in self._buckets:
            bucket.wait()

    def close(self) -> None:
        """Removes the hooks from the parameters."""
        self._hooks.close()


def late_gradient_error(name: str) -> OarlockError:
    """Returns the error for a gradient that arrives after its sum over the ranks has started."""
    return OarlockError(
        f"{name} got another gradient after its sum over the ranks had started. If the model "
        "calls torch.utils.checkpoint, pass use_reentrant=False. In a pipeline, use a parameter "
        "only in a module that holds it, or pass it to the module as an argument."
    )


def _assign_to_buckets(parameters: Mapping[str, nn.Parameter]) -> list[dict[str, nn.Parameter]]:
    """Groups the parameters into buckets, each of one dtype and up to `BUCKET_BYTES`.

    They are taken in reverse order of definition, which is about the order of their gradients.
    """
    buckets: list[dict[str, nn.Parameter]] = []
    bucket_bytes = 0
    dtype = None
    for name, parameter in reversed(list(parameters.items())):
        nbytes = compat.local_tensor(parameter).nbytes
        if parameter.dtype != dtype or bucket_bytes + nbytes > BUCKET_BYTES:
            buckets.append({})
            bucket_bytes = 0
            dtype = parameter.dtype
        buckets[-1][name] = parameter
        bucket_bytes += nbytes
    return buckets


def _move_gradient(parameter: Tensor, view: Tensor) -> None:
    """Makes a bucket's view the parameter's gradient, so that later passes add to it in place.

    A parameter without a gradient gets zeros.
    """
    if parameter.grad is None:
        compat.local_tensor(view).zero_()
    elif parameter.grad is not view:
        compat.local_tensor(view).copy_(compat.local_tensor(parameter.grad))
    parameter.grad = view
