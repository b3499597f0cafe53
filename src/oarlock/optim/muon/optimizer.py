"""Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for the rest, on any layout."""

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from oarlock import compat
from oarlock.distributed.mesh import Mesh
from oarlock.errors import InputError
from oarlock.optim.muon.distribution import MuonGroup, MuonWorkItem, build_muon_groups, views
from oarlock.settings import Settings

if TYPE_CHECKING:
    from oarlock.optim.groups import ParamGroup

MUON_ONLY = ("momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn")
ADAMW_ONLY = ("betas", "adamw_lr", "adamw_eps")


def newton_schulz(x: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Moves the singular values of each matrix towards 1, by Newton-Schulz steps. It spoils `x`."""
    (a, b, c) = coefficients
    is_tall = x.shape[1] > x.shape[2]
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps))
    for _ in range(steps):
        gram = x.mT @ x if is_tall else x @ x.mT
        gram = gram.baddbmm(gram, gram, beta=b, alpha=c)
        x = x.baddbmm(x, gram, beta=a) if is_tall else x.baddbmm(gram, x, beta=a)
    return x


def _working_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The iteration magnifies rounding, so only a run in 16 bits does it in 16 bits."""
    if precision not in ("bf16", "fp16"):
        return torch.float64 if precision == "fp64" else torch.float32
    if device.type == "cuda":
        is_fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_fast = device.type != "cpu" or compat.cpu_has_fast_matmul(torch.bfloat16)
    return torch.bfloat16 if is_fast else torch.float32


class Muon(torch.optim.Optimizer):
    """With the arguments of `torch.optim.Muon`. The engine says which groups are `orthogonal`."""

    found_inf: Tensor
    """1 if the step is to change nothing, else 0. It stays on the device."""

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
        defaults = {n: v for n, v in locals().items() if n not in ("self", "params", "__class__")}
        needs = {
            "lr should be 0 or more": 0 <= lr < math.inf,
            "adamw_lr should be 0 or more": 0 <= (adamw_lr or 0) < math.inf,
            "weight_decay should be 0 or more": 0 <= weight_decay < math.inf,
            "momentum should be 0 or more, and below 1": 0 <= momentum < 1,
            "betas should be 0 or more, and below 1": all(0 <= beta < 1 for beta in betas),
            "eps should be above 0": eps > 0,
            "adamw_eps should be 0 or more": adamw_eps >= 0,
            "ns_steps should be from 0 to 99": 0 <= ns_steps < 100,
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise InputError(f"{unmet[0]}, but it is {defaults[unmet[0].split()[0]]}.")
        super().__init__(params, defaults)
        # So that a scheduler which moves momentum finds the one that the group has.
        for group in self.param_groups:
            for name in MUON_ONLY if group["orthogonal"] is False else ADAMW_ONLY:
                del group[name]

    def lay_out_on_mesh(self, mesh: Mesh, groups: list["ParamGroup"], settings: Settings) -> None:
        """All ranks call this together, before the first step."""
        if any(group["orthogonal"] is None for group in self.param_groups if group["params"]):
            raise InputError("optimizer: give Muon as {type: muon}, and not through a factory.")
        matrices = groups[0].matrices or {}
        held = {
            name: (parameter, number, matrices[name])
            for number, (group, own) in enumerate(zip(groups, self.param_groups, strict=True))
            for name, parameter in zip(group.parameters, own["params"], strict=True)
            if own["orthogonal"]
        }
        self._crews = build_muon_groups(held, mesh)
        self._device = mesh.device
        self._dtype = _working_dtype(settings.precision, mesh.device)
        tensors = [compat.local_tensor(p) for group in self.param_groups for p in group["params"]]
        self._home = tensors[0].device if tensors else mesh.device
        self._weights_dtype = torch.promote_types(self._dtype, torch.float32)
        self._is_fused = compat.has_fused_kernel(torch.optim.AdamW, self._home.type) and all(
            tensor.is_floating_point() for tensor in tensors
        )
        for group in self.param_groups:  # Loading reads this, to put AdamW's steps in their place.
            group["fused"] = self._is_fused
        self.found_inf = torch.zeros((), dtype=torch.float32, device=self._home)
        if self._is_fused:
            compat.mark_supports_found_inf(self)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["orthogonal"]:
                self._make_state(used, "momentum_buffer")
            elif used:
                self._make_state(used, "exp_avg", "exp_avg_sq")
                self._adamw(used, group)
        for crew in self._crews:
            for hands in crew.rounds():
                self._round(crew, hands)

    def _make_state(self, parameters: list[Tensor], *names: str) -> None:
        """A resumed run may have moved a parameter from one method to the other."""
        for parameter in parameters:
            if names[0] not in self.state[parameter]:
                self.state[parameter] = {name: torch.zeros_like(parameter) for name in names}
                if "exp_avg" in names:
                    device = self._home if self._is_fused else "cpu"
                    step = torch.zeros((), dtype=torch.float32, device=device)
                    self.state[parameter]["step"] = step

    def _adamw(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        def each(name: str) -> list[Tensor]:
            return [compat.local_tensor(self.state[parameter][name]) for parameter in parameters]

        adamw(
            [compat.local_tensor(parameter) for parameter in parameters],
            [compat.local_tensor(parameter.grad) for parameter in parameters],  # type: ignore[arg-type]
            *(each("exp_avg"), each("exp_avg_sq"), [], each("step")),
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

    def _round(self, crew: MuonGroup, hands: list[list[MuonWorkItem]]) -> None:
        def gradients(units: list[MuonWorkItem]) -> tuple[Tensor, list[Tensor]]:
            shapes = crew.shapes(units)
            size = sum(map(math.prod, shapes))
            flat = torch.empty(size, dtype=self._weights_dtype, device=self._home)
            parts = views(flat, shapes)
            if units:
                compat.foreach_copy_(parts, [unit.of(unit.parameter.grad) for unit in units])
            return flat, parts

        def directions(units: list[MuonWorkItem]) -> Tensor:
            """From the momentum as it was, which only moves once the step is known to count."""
            flat, parts = gradients(units)
            for group, some, theirs in self._by_kind(units, parts):
                weight = group["momentum"] ** (2 if group["nesterov"] else 1)
                compat.foreach_lerp_(theirs, self._momenta(some), weight)
            return flat.to(self._device, self._dtype)

        skips = self.found_inf.bool()
        counts = 1 - self.found_inf.to(self._weights_dtype)
        for units, updates in crew.updates(hands, directions, self._orthogonalise):
            updates = updates.to(self._home, self._weights_dtype).masked_fill_(skips, 0)
            parts = views(updates, crew.shapes(units))
            for group, some, theirs in self._by_kind(units, parts):
                weights = [unit.of(unit.parameter) for unit in some]
                if decay := group["lr"] * group["weight_decay"]:
                    compat.foreach_multiply_(weights, 1 - decay * counts)
                rate = group["lr"] * _scale(group["adjust_lr_fn"], *some[0].matrices[1:])
                compat.foreach_add_(weights, theirs, alpha=-rate)
            compat.foreach_copy_(parts, [unit.of(unit.parameter.grad) for unit in units])
            updates.masked_fill_(skips, 0)
            for group, some, theirs in self._by_kind(units, parts):
                momenta = self._momenta(some)
                share = 1 - group["momentum"]
                compat.foreach_multiply_(momenta, 1 - share * counts)
                compat.foreach_add_(momenta, theirs, alpha=share)

    def _orthogonalise(self, units: list[MuonWorkItem], flat: Tensor) -> None:
        for group, some, _ in self._by_kind(units, units):
            size = sum(unit.size for unit in some)
            batch = flat[:size].view(-1, *some[0].matrices[1:])
            flat = flat[size:]
            how = group["ns_coefficients"], group["ns_steps"], group["eps"]
            batch.copy_(newton_schulz(batch, *how))

    def _by_kind(self, units: list[MuonWorkItem], beside: list[Any]) -> Any:
        """Each run of like units, with its group's options and its items of `beside`."""
        for _, run in itertools.groupby(zip(units, beside, strict=True), lambda pair: pair[0].kind):
            some, items = map(list, zip(*run, strict=True))
            yield self.param_groups[some[0].group], some, items

    def _momenta(self, units: list[MuonWorkItem]) -> list[Tensor]:
        return [unit.of(self.state[unit.parameter]["momentum_buffer"]) for unit in units]


def _scale(adjust_lr_fn: str | None, rows: int, columns: int) -> float:
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    if adjust_lr_fn == "spectral_unclamped":
        return math.sqrt(rows / columns)
    return math.sqrt(max(1, rows / columns))
