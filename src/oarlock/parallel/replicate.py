"""Sums the gradients of ranks that hold the same parameters, during the backward pass or after.

Unlike DDP's, the buckets never change, so a resumed run adds in the same order as an unbroken
one; and any rank may leave any parameter unused.
"""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from oarlock import compat
from oarlock.errors import OarlockError

BUCKET_BYTES = 24 << 20


@dataclass
class _Bucket:
    flat: Tensor
    views: dict[str, Tensor]
    waiting_for: set[str] = field(default_factory=set)


def _bucket(parameters: Mapping[str, nn.Parameter]) -> _Bucket:
    mine = [compat.local(parameter) for parameter in parameters.values()]
    sizes = [tensor.numel() for tensor in mine]
    flat = torch.zeros(sum(sizes), dtype=mine[0].dtype, device=mine[0].device)
    views = {}
    for (name, parameter), tensor, part in zip(
        parameters.items(), mine, flat.split(sizes), strict=True
    ):
        # Fused optimizers need a gradient with its parameter's strides, such as channels-last.
        view = part.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())
        views[name] = view if tensor is parameter else compat.laid_out_as(parameter, view)
    return _Bucket(flat, views)


def _buckets(parameters: Mapping[str, nn.Parameter]) -> list[_Bucket]:
    """In reverse order of definition, which is about the order in which gradients arrive."""
    runs: list[dict[str, nn.Parameter]] = []
    size, dtype = 0, None
    for name, parameter in reversed(list(parameters.items())):
        weight = compat.local(parameter).nbytes
        if parameter.dtype != dtype or size + weight > BUCKET_BYTES:
            runs.append({})
            size, dtype = 0, parameter.dtype
        runs[-1][name] = parameter
        size += weight
    return [_bucket(run) for run in runs]


class Replicas:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        group: dist.ProcessGroup,
        watch: bool,
        overlap: bool = True,
    ) -> None:
        """Without `watch`, the gradients come from another sum, and this one follows it.

        Without `overlap`, nothing is sent before `finish`.
        """
        self._parameters, self._group, self._overlap = parameters, group, overlap
        self._buckets = _buckets(parameters)
        self._sums: list[dist.Work | None] = []
        self._is_last_pass = False
        self._hooks = contextlib.ExitStack()
        for number, bucket in enumerate(self._buckets if watch else ()):
            for name in bucket.views:
                hook = functools.partial(self._arrived, number, name)
                self._hooks.enter_context(parameters[name].register_post_accumulate_grad_hook(hook))

    def close(self) -> None:
        self._hooks.close()

    def before_pass(self, is_last: bool) -> None:
        self._is_last_pass = is_last and self._overlap
        for bucket in self._buckets if self._is_last_pass else ():
            bucket.waiting_for = set(bucket.views)

    def _arrived(self, number: int, name: str, parameter: Tensor) -> None:
        if number < len(self._sums):
            raise OarlockError(
                f"{name} got a second gradient in one backward pass, after the first had been "
                "sent. If the model calls torch.utils.checkpoint, pass use_reentrant=False."
            )
        bucket = self._buckets[number]
        if parameter.grad is None:
            return
        _move_gradient(parameter, bucket.views[name])
        if self._is_last_pass:
            bucket.waiting_for.discard(name)
            self._send(only_ready=True)

    def _send(self, only_ready: bool) -> None:
        """Every rank sends the buckets in the same order, whichever are ready first."""
        for bucket in self._buckets[len(self._sums) :]:
            if only_ready and bucket.waiting_for:
                return
            for name, view in bucket.views.items():
                _move_gradient(self._parameters[name], view)
            self._sums.append(
                dist.all_reduce(bucket.flat, group=self._group, async_op=self._overlap)
            )

    def finish(self) -> None:
        self._send(only_ready=False)
        for work in filter(None, self._sums):
            work.wait()  # On a GPU this orders streams, and the host goes on.
        self._sums, self._is_last_pass = [], False


def _move_gradient(parameter: Tensor, view: Tensor) -> None:
    """Once it is in the bucket, later passes add to it in place."""
    if parameter.grad is None:
        compat.local(view).zero_()
    elif parameter.grad is not view:
        compat.local(view).copy_(compat.local(parameter.grad))
    parameter.grad = view
