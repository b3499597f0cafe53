"""Data parallel: sums the gradients of whole parameters over ranks, during the backward pass.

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

from oarlock.errors import OarlockError

BUCKET_BYTES = 24 << 20


@dataclass
class _Bucket:
    flat: Tensor
    views: dict[str, Tensor]
    waiting_for: set[str] = field(default_factory=set)


def _bucket(parameters: Mapping[str, nn.Parameter]) -> _Bucket:
    first = next(iter(parameters.values()))
    sizes = [parameter.numel() for parameter in parameters.values()]
    flat = torch.zeros(sum(sizes), dtype=first.dtype, device=first.device)
    # Fused optimizers need a gradient with its parameter's strides, such as channels-last.
    views = {
        name: part.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
        for (name, p), part in zip(parameters.items(), flat.split(sizes), strict=True)
    }
    return _Bucket(flat, views)


def _buckets(parameters: Mapping[str, nn.Parameter]) -> list[_Bucket]:
    """In reverse order of definition, which is about the order in which gradients arrive."""
    runs: list[dict[str, nn.Parameter]] = []
    size, dtype = 0, None
    for name, parameter in reversed(list(parameters.items())):
        if parameter.dtype != dtype or size + parameter.nbytes > BUCKET_BYTES:
            runs.append({})
            size, dtype = 0, parameter.dtype
        runs[-1][name] = parameter
        size += parameter.nbytes
    return [_bucket(run) for run in runs]


class Replicas:
    def __init__(self, parameters: Mapping[str, nn.Parameter], group: dist.ProcessGroup) -> None:
        self.used: set[str] = set()
        self._parameters, self._group = parameters, group
        self._buckets = _buckets(parameters)
        self._sums: list[dist.Work] = []
        self._is_last_pass = False
        self._hooks = contextlib.ExitStack()
        for number, bucket in enumerate(self._buckets):
            for name in bucket.views:
                hook = functools.partial(self._arrived, number, name)
                self._hooks.enter_context(parameters[name].register_post_accumulate_grad_hook(hook))

    def close(self) -> None:
        self._hooks.close()

    def before_pass(self, is_first: bool, is_last: bool) -> None:
        if is_first:
            self.used = set()
        self._is_last_pass = is_last
        for bucket in self._buckets if is_last else ():
            bucket.waiting_for = set(bucket.views)

    def _arrived(self, number: int, name: str, parameter: Tensor) -> None:
        if number < len(self._sums):
            raise OarlockError(
                f"{name} got a second gradient in one backward pass, after the first had been "
                "sent. If the model calls torch.utils.checkpoint, pass use_reentrant=False."
            )
        bucket = self._buckets[number]
        if parameter.grad is not None:
            self.used.add(name)
            if parameter.grad is not bucket.views[name]:  # Later passes add in place.
                parameter.grad = bucket.views[name].copy_(parameter.grad)
        if self._is_last_pass:
            bucket.waiting_for.discard(name)
            self._send(only_ready=True)

    def _send(self, only_ready: bool) -> None:
        """Every rank sends the buckets in the same order, whichever are ready first."""
        for bucket in self._buckets[len(self._sums) :]:
            if only_ready and bucket.waiting_for:
                return
            for name in bucket.views.keys() - self.used:
                self._parameters[name].grad = bucket.views[name].zero_()
            self._sums.append(dist.all_reduce(bucket.flat, group=self._group, async_op=True))

    def finish(self) -> None:
        self._send(only_ready=False)
        for work in self._sums:
            work.wait()  # On a GPU this orders streams, and the host goes on.
        self._sums, self._is_last_pass = [], False
