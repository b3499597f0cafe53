"""Muon (Jordan et al., 2024) for a model's hidden matrices, with AdamW for its other parameters.

Muon keeps a momentum for each matrix, as SGD does, and orthogonalises the update with a few
Newton-Schulz steps. Unlike `torch.optim.Muon`, this optimizer accepts all of a model's parameters,
and it makes the same updates however the matrices are split between ranks.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from oarlock import compat
from oarlock.cpu import gpu_emulation
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError
from oarlock.optim.muon.distribution import (
    MuonGroup,
    MuonWorkItem,
    Round,
    build_muon_groups,
    split_flat,
)
from oarlock.settings import Settings

if TYPE_CHECKING:
    from oarlock.optim.groups import ParamGroup

# The options that only Muon reads, and those that only AdamW reads.
MUON_ONLY = ("momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn")
ADAMW_ONLY = ("betas", "adamw_lr", "adamw_eps")


def newton_schulz(x: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Returns a batch of matrices with their singular values moved towards 1. It overwrites `x`."""
    a, b, c = coefficients
    is_tall = x.shape[1] > x.shape[2]
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps))
    for _ in range(steps):
        gram = x.mT @ x if is_tall else x @ x.mT
        gram = gram.baddbmm(gram, gram, beta=b, alpha=c)
        x = x.baddbmm(x, gram, beta=a) if is_tall else x.baddbmm(gram, x, beta=a)
    return x


def _working_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Returns the dtype of the Newton-Schulz steps.

    The steps magnify rounding errors, so they use bf16 only in a run that computes in 16 bits, and
    only on a device that multiplies bf16 matrices fast.
    """
    if precision not in ("bf16", "fp16"):
        return torch.float64 if precision == "fp64" else torch.float32
    if device.type == "cuda":
        is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "cpu":
        is_fast = compat.cpu_has_fast_matmul(torch.bfloat16) or gpu_emulation.is_on
    else:
        is_fast = True
    return torch.bfloat16 if is_fast else torch.float32


def _lr_adjustment(adjust_lr_fn: str | None, rows: int, columns: int) -> float:
    """Returns the factor on the learning rate of a matrix with this shape."""
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    if adjust_lr_fn == "spectral_unclamped":
        return math.sqrt(rows / columns)
    return math.sqrt(max(1, rows / columns))


class Muon(torch.optim.Optimizer):
    """Updates the `orthogonal` parameter groups by Muon, and the other groups by AdamW.

    The arguments up to `adjust_lr_fn` are those of `torch.optim.Muon`. `betas`, `adamw_lr` and
    `adamw_eps` are for AdamW. `optim.groups` sets `orthogonal` on each group, and
    `lay_out_on_mesh` must be called before the first step.

    Attributes:
        found_inf: A scalar tensor that is 1 if the step is to change nothing, and otherwise 0.
            The host never reads it, so a step does not wait for the device.
    """

    found_inf: Tensor

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        adamw_lr: float | None = None,
        adamw_eps: float = 1e-8,
        orthogonal: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "betas": betas,
            "adamw_lr": adamw_lr,
            "adamw_eps": adamw_eps,
            "orthogonal": orthogonal,
        }
        requirements = [
            ("lr", "0 or more", 0 <= lr < math.inf),
            ("adamw_lr", "0 or more", 0 <= (adamw_lr or 0) < math.inf),
            ("weight_decay", "0 or more", 0 <= weight_decay < math.inf),
            ("momentum", "0 or more, and below 1", 0 <= momentum < 1),
            ("betas", "0 or more, and below 1", all(0 <= beta < 1 for beta in betas)),
            ("eps", "above 0", eps > 0),
            ("adamw_eps", "0 or more", adamw_eps >= 0),
            ("ns_steps", "from 0 to 99", 0 <= ns_steps < 100),
        ]
        for name, requirement, is_met in requirements:
            if not is_met:
                raise InputError(f"{name} should be {requirement}, but it is {defaults[name]}.")
        super().__init__(params, defaults)
        # A parameter group keeps either Muon's options or AdamW's. A scheduler that varies momentum
        # then finds only the option that the group uses, `momentum` or `betas`.
        for group in self.param_groups:
            unused = MUON_ONLY if group["orthogonal"] is False else ADAMW_ONLY
            for name in unused:
                del group[name]

    def lay_out_on_mesh(self, mesh: Mesh, groups: list["ParamGroup"], settings: Settings) -> None:
        """Divides the matrices among the ranks. All ranks call it together, before any step."""
        if any(group["orthogonal"] is None for group in self.param_groups if group["params"]):
            raise InputError("optimizer: give Muon as {type: muon}, and not through a factory.")
        shapes = groups[0].matrices or {}
        matrices = {}
        for index, (named, group) in enumerate(zip(groups, self.param_groups, strict=True)):
            for name, parameter in zip(named.parameters, group["params"], strict=True):
                if group["orthogonal"]:
                    matrices[name] = (parameter, index, shapes[name])
        self._muon_groups = build_muon_groups(matrices, mesh)

        # The Newton-Schulz steps run on the mesh's device. The rest of the update runs where the
        # weights are, which is the host if they are offloaded.
        self._compute_device = mesh.device
        self._compute_dtype = _working_dtype(settings.precision, mesh.device)
        tensors = [compat.local_tensor(p) for group in self.param_groups for p in group["params"]]
        is_offloaded = any(tensor.is_cpu for tensor in tensors)
        self._weights_device = torch.device("cpu") if is_offloaded else mesh.device
        for name, (parameter, _, _) in matrices.items():
            if is_offloaded and not compat.local_tensor(parameter).is_cpu:
                raise InputError(
                    f"sharding.offload: {name} stays on the device, where Muon cannot update it "
                    "with the offloaded matrices. Put it in a group with orthogonal: false."
                )
        self._weights_dtype = torch.promote_types(self._compute_dtype, torch.float32)

        has_kernel = compat.has_fused_kernel(torch.optim.AdamW, self._weights_device.type)
        self._is_fused = has_kernel and all(tensor.is_floating_point() for tensor in tensors)
        for group in self.param_groups:
            # Loading a checkpoint reads this option to choose the device of AdamW's `step`.
            group["fused"] = self._is_fused
        self.found_inf = torch.zeros((), dtype=torch.float32, device=self._weights_device)
        if self._is_fused:
            compat.mark_supports_found_inf(self)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Updates the parameters that have gradients. All ranks call this together."""
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["orthogonal"]:
                self._init_state(parameters, "momentum_buffer")
            elif parameters:
                self._init_state(parameters, "exp_avg", "exp_avg_sq")
                self._step_adamw(parameters, group)
        for muon_group in self._muon_groups:
            for assigned in muon_group.rounds():
                self._step_muon_round(muon_group, assigned)

    def _init_state(self, parameters: list[Tensor], *keys: str) -> None:
        """Creates zero state under `keys` for each parameter that does not have that state yet.

        Such a parameter's other state is dropped. It has some if a resumed run has moved it from
        Muon to AdamW, or the other way.
        """
        for parameter in parameters:
            if keys[0] not in self.state[parameter]:
                self.state[parameter] = {key: torch.zeros_like(parameter) for key in keys}
                if "exp_avg" in keys:
                    device = compat.local_tensor(parameter).device if self._is_fused else "cpu"
                    step = torch.zeros((), dtype=torch.float32, device=device)
                    self.state[parameter]["step"] = step

    def _step_adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        def local_state(key: str) -> list[Tensor]:
            return [compat.local_tensor(self.state[parameter][key]) for parameter in parameters]

        adamw(
            params=[compat.local_tensor(parameter) for parameter in parameters],
            grads=[compat.local_tensor(p.grad) for p in parameters if p.grad is not None],
            exp_avgs=local_state("exp_avg"),
            exp_avg_sqs=local_state("exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=local_state("step"),
            fused=self._is_fused or None,
            found_inf=self.found_inf if self._is_fused else None,
            has_complex=not self._is_fused,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["adamw_eps"],
            maximize=False,
        )

    def _step_muon_round(self, muon_group: MuonGroup, assigned: Round) -> None:
        """Updates the weights and momenta of the matrices in one of `muon_group.rounds()`."""

        def make_directions(items: list[MuonWorkItem]) -> Tensor:
            return self._make_directions(items, muon_group.local_shapes(items))

        # A skipped step runs the same operators, with masks that make them change nothing.
        is_skipped = self.found_inf.bool()
        one_unless_skipped = 1 - self.found_inf.to(self._weights_dtype)
        for items, flat in muon_group.run_round(assigned, make_directions, self._orthogonalise):
            flat = flat.to(self._weights_device, self._weights_dtype).masked_fill_(is_skipped, 0)
            views = split_flat(flat, muon_group.local_shapes(items))
            for group, span in self._batches(items):
                batch = items[span]
                weights = [item.local_view(item.parameter) for item in batch]
                decay = group["lr"] * group["weight_decay"]
                if decay:
                    compat.foreach_multiply_(weights, 1 - decay * one_unless_skipped)
                _, rows, columns = batch[0].matrices
                rate = group["lr"] * _lr_adjustment(group["adjust_lr_fn"], rows, columns)
                compat.foreach_add_(weights, views[span], alpha=-rate)

            # The updates have been applied, so their memory is reused for the gradients.
            compat.foreach_copy_(views, [item.local_gradient() for item in items])
            flat.masked_fill_(is_skipped, 0)
            for group, span in self._batches(items):
                momenta = self._momenta(items[span])
                gradient_share = 1 - group["momentum"]
                compat.foreach_multiply_(momenta, 1 - gradient_share * one_unless_skipped)
                compat.foreach_add_(momenta, views[span], alpha=gradient_share)

    def _make_directions(self, items: list[MuonWorkItem], shapes: list[list[int]]) -> Tensor:
        """Returns a flat tensor that blends each item's local gradient with its momentum.

        This reads the momentum of the previous step and leaves it alone, because the momentum must
        not move if the step is skipped.
        """
        size = sum(map(math.prod, shapes))
        flat = torch.empty(size, dtype=self._weights_dtype, device=self._weights_device)
        views = split_flat(flat, shapes)
        if items:
            compat.foreach_copy_(views, [item.local_gradient() for item in items])
        for group, span in self._batches(items):
            momentum_share = group["momentum"] ** (2 if group["nesterov"] else 1)
            compat.foreach_lerp_(views[span], self._momenta(items[span]), momentum_share)
        return flat.to(self._compute_device, self._compute_dtype)

    def _orthogonalise(self, items: list[MuonWorkItem], flat: Tensor) -> None:
        """Orthogonalises, in place, a flat tensor that holds the items' whole matrices."""
        for group, span in self._batches(items):
            batch = items[span]
            size = sum(item.numel for item in batch)
            _, rows, columns = batch[0].matrices
            matrices = flat[:size].view(-1, rows, columns)
            flat = flat[size:]
            matrices.copy_(
                newton_schulz(matrices, group["ns_coefficients"], group["ns_steps"], group["eps"])
            )

    def _batches(self, items: list[MuonWorkItem]) -> Iterator[tuple[dict[str, Any], slice]]:
        """Splits `items` into batches of consecutive items that have the same `batch_key`.

        Yields each batch's parameter group, and the slice of `items` that the batch covers.
        """
        start = 0
        for _, run in itertools.groupby(items, lambda item: item.batch_key):
            stop = start + len(list(run))
            yield self.param_groups[items[start].group_index], slice(start, stop)
            start = stop

    def _momenta(self, items: list[MuonWorkItem]) -> list[Tensor]:
        return [item.local_view(self.state[item.parameter]["momentum_buffer"]) for item in items]
