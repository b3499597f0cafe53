"""Muon (Jordan et al., 2024), which leaves the task's long plateaus sooner than AdamW does.

PyTorch's own takes matrices only and works in bf16, whose rounding would depend on the layout.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def orthogonalised(matrices: Tensor) -> Tensor:
    """Moves the singular values of each towards 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.AdamW):
    """Groups with `orthogonal: false` get AdamW. The others' steps are scaled to the same size."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.01,
        momentum: float = 0.95,
        orthogonal: bool = True,
    ) -> None:
        super().__init__(params, lr, betas, weight_decay=weight_decay)
        for group in self.param_groups:
            group.setdefault("momentum", momentum)
            if group.setdefault("orthogonal", orthogonal) and any(
                parameter.ndim != 2 for parameter in group["params"]
            ):
                raise ValueError("give what is not a matrix a group with orthogonal: false")

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["orthogonal"]]
        try:
            loss = super().step(closure)
        finally:
            self.param_groups = groups
        for group in groups:
            if group["orthogonal"]:
                self._step_matrices(group)
        return loss

    def _step_matrices(self, group: dict[str, Any]) -> None:
        alike: dict[torch.Size, dict[Tensor, Tensor]] = defaultdict(dict)
        for weight in (p for p in group["params"] if p.grad is not None):
            if not (state := self.state[weight]):
                # AdamW expects a step in each state that it loads.
                state.update(step=torch.zeros(()), momentum_buffer=torch.zeros_like(weight))
            state["step"] += 1
            average = state["momentum_buffer"].lerp_(weight.grad, 1 - group["momentum"])
            ahead = weight.grad.lerp(average, group["momentum"])
            alike[weight.shape][weight] = (
                ahead.full_tensor() if isinstance(ahead, DTensor) else ahead
            )
        for shape, directions in alike.items():
            updates = orthogonalised(torch.stack(list(directions.values())))
            for weight, update in zip(directions, updates, strict=True):
                if isinstance(weight, DTensor):
                    layout = weight.device_mesh, weight.placements
                    update = distribute_tensor(update, *layout, src_data_rank=None)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-0.2 * max(shape) ** 0.5 * group["lr"])
