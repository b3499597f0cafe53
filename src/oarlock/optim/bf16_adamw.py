"""AdamW that stores its two moments in bf16, which halves the optimizer's state.

With `beta2=0.999`, a step changes the second moment by less than bf16 can resolve, so rounding to
the nearest value would stop it from ever decaying. The moments are therefore rounded up or down at
random, and are right on average. Each draw is a hash of the run's seed, the parameter's name, the
step, and the element's index in the whole tensor, so it does not depend on the layout.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oarlock.distributed.shards import local_shard
from oarlock.errors import InputError
from oarlock.random.seeds import derive_key
from oarlock.random.stateless import mix32

_MOMENTS = ("exp_avg", "exp_avg_sq")
# A large tensor is updated in blocks of about this many elements, to bound the temporary memory.
_BLOCK_ELEMENTS = 1 << 22
# `mix32` maps 0 to 0, so indices are moved away from it.
_INDEX_OFFSET = 0x3C6EF372


def position_hashes(key: int, offsets: Sequence[int], block: Tensor) -> Tensor:
    """Returns 32 random bits for each element of a block that starts at `offsets` in a tensor."""
    hashes = torch.full((), key >> 33, dtype=torch.int32, device=block.device)
    for offset, size in zip(offsets, block.shape, strict=True):
        first = _INDEX_OFFSET + offset
        indices = torch.arange(first, first + size, device=block.device).int()
        hashes = mix32(hashes.unsqueeze(-1) ^ mix32(indices))
    return hashes if block.ndim else mix32(hashes)


def round_to_bf16(values: Tensor, noise: Tensor) -> Tensor:
    """Rounds stochastically, by the low 16 bits of the integers `noise`.

    A bf16 number is the upper half of an fp32 number. Adding the noise to the lower half carries
    into the upper half with a probability that is proportional to the lower half.
    """
    bits = (noise & 0xFFFF).add_(values.float().view(torch.int32))
    return bits.bitwise_and_(-0x10000).view(torch.float32).bfloat16()


class Bf16AdamW(torch.optim.Optimizer):
    """AdamW with moments in bf16. The arguments are those of `torch.optim.AdamW`.

    It is given each rank's shards as plain tensors, and `locate` must be called before a step. The
    update of a step is computed in the weights' own precision, before the moments are rounded.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)
        for group in self.param_groups:
            for name in ("lr", "eps", "weight_decay"):
                if not 0 <= group[name] < math.inf:
                    raise InputError(f"{name} should be 0 or more, but it is {group[name]}.")
            if not all(0 <= beta < 1 for beta in group["betas"]):
                raise InputError(f"betas should be from 0 to below 1, but are {group['betas']}.")
            if any(tensor.is_complex() for tensor in group["params"]):
                raise InputError("bf16 has no complex numbers. Use optimizer.type=adamw.")
        self._seed = 0
        self._origins: dict[Tensor, tuple[str, Tensor]] = {}

    def locate(
        self, shards: Mapping[str, Tensor], parameters: Mapping[str, Tensor], seed: int
    ) -> None:
        """Records which of the model's `parameters` each of the optimizer's `shards` is part of."""
        self._seed = seed
        self._origins = {shard: (name, parameters[name]) for name, shard in shards.items()}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Updates each tensor that has a gradient."""
        for group in self.param_groups:
            for shard in group["params"]:
                if shard.grad is not None:
                    self._update(shard, group)

    def _update(self, shard: Tensor, group: Mapping[str, Any]) -> None:
        assert shard.grad is not None
        name, parameter = self._origins[shard]
        state = self.state[shard]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float64, device="cpu")
            for moment in _MOMENTS:
                state[moment] = torch.zeros_like(shard, dtype=torch.bfloat16)
        state["step"] += 1
        step = int(state["step"])
        key = derive_key(self._seed, "moments", name, step)
        beta1, beta2 = group["betas"]
        tensors = [shard, shard.grad, state["exp_avg"], state["exp_avg_sq"]]
        for offsets, (weight, gradient, stored_avg, stored_avg_sq) in _blocks(tensors, parameter):
            exp_avg = stored_avg.to(weight.dtype, copy=True).lerp_(gradient, 1 - beta1)
            exp_avg_sq = stored_avg_sq.to(weight.dtype, copy=True).mul_(beta2)
            exp_avg_sq.addcmul_(gradient, gradient, value=1 - beta2)
            noise = position_hashes(key, offsets, weight)
            stored_avg.copy_(round_to_bf16(exp_avg, noise))
            stored_avg_sq.copy_(round_to_bf16(exp_avg_sq, noise >> 16))
            divisor = exp_avg_sq.sqrt_().div_(math.sqrt(1 - beta2**step)).add_(group["eps"])
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.addcdiv_(exp_avg, divisor, value=-group["lr"] / (1 - beta1**step))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads saved state. PyTorch's own method would widen the moments to the weights' dtype."""
        super().load_state_dict(state_dict | {"state": {}})
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for shard, index in zip(group["params"], saved_group["params"], strict=True):
                saved = state_dict["state"].get(index)
                if saved:
                    moments = {
                        name: saved[name].to(shard.device, torch.bfloat16) for name in _MOMENTS
                    }
                    self.state[shard] = {"step": saved["step"].to("cpu", torch.float64), **moments}


def _blocks(
    tensors: list[Tensor], parameter: Tensor
) -> Iterator[tuple[tuple[int, ...], list[Tensor]]]:
    """Yields the same block of each of the `tensors`, with its offsets in the whole `parameter`."""
    pieces_of_each = [local_shard(tensor, like=parameter).pieces for tensor in tensors]
    for pieces in zip(*pieces_of_each, strict=True):
        offsets, first = pieces[0]
        if first.numel() <= _BLOCK_ELEMENTS:
            yield offsets, [piece.tensor for piece in pieces]
            continue
        rows = max(1, _BLOCK_ELEMENTS * len(first) // first.numel())
        for start in range(0, len(first), rows):
            block = [piece.tensor[start : start + rows] for piece in pieces]
            yield (offsets[0] + start, *offsets[1:]), block
