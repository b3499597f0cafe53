"""The private PyTorch names for calling fused Adam's kernel directly."""

import sys
from collections.abc import Callable

import torch

from oarlock.compat import without_compiler

_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


def direct_step(optimizer: torch.optim.Optimizer) -> Callable[[], bool] | None:
    """Calls fused Adam's CPU kernel without the Python around it, which a small model notices.

    It says whether it could. A parameter's first step, which makes its state, is the optimizer's.
    """
    kinds = torch.optim.Adam, torch.optim.AdamW
    if type(optimizer) not in (*kinds, *map(without_compiler, kinds)) or not all(
        group["fused"]
        and not group["amsgrad"]
        and all(p.is_cpu and p.dtype == group["params"][0].dtype for p in group["params"])
        for group in optimizer.param_groups
    ):
        return None
    common = vars(sys.modules["torch.optim.optimizer"])
    hooks = [common[f"_global_optimizer_{when}_hooks"] for when in ("pre", "post")]
    hooks += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    one = torch.ones((), dtype=torch.float32, device="cpu")

    def step() -> bool:
        if any(hooks):
            return False
        groups = optimizer.param_groups
        used = [[p for p in group["params"] if p.grad is not None] for group in groups]
        states = [[optimizer.state.get(p, {}) for p in tensors] for tensors in used]
        if not all(map(all, states)):
            return False
        for group, tensors, theirs in zip(groups, used, states, strict=True):
            if not tensors:
                continue
            means, squares, steps = ([s[n] for s in theirs] for n in _ADAM_STATE)
            torch._foreach_add_(steps, [one] * len(steps))  # Thrice as fast as a number.
            (torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_)(
                *(tensors, [p.grad for p in tensors], means, squares, [], steps),
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=group["maximize"],
            )
        return True

    return step
