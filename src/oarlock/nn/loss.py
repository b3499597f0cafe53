"""A linear layer and cross-entropy in one, which never holds all the logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.mesh.collectives import Team, gathered, gathered_shares, summed
from oarlock.nn.fused import Fused

# Logits in a chunk: about what a CPU's cache holds, and enough to keep a GPU busy.
_CHUNK_LOGITS_ON_CPU, _CHUNK_LOGITS = 2**23, 2**27


def _losses(logits: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """A chunk's summed loss and the logits' gradient, which may take their place."""
    exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scored = (labels != ignored).unsqueeze(1)
    targets = torch.where(scored, labels.unsqueeze(1), 0)
    largest, picked = exact.amax(1, keepdim=True), exact.gather(1, targets)
    weights = (exact - largest if torch.compiler.is_compiling() else exact.sub_(largest)).exp_()
    mass = weights.sum(1, keepdim=True)
    total = torch.where(scored, mass.log() + largest - picked, 0).sum()
    if torch.compiler.is_compiling():  # The comparison fuses into the loop. A scatter would not.
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        gradient = weights * (scored / mass) - (is_target & scored).to(exact.dtype)
    else:
        gradient = weights.mul_(scored / mass).scatter_add_(1, targets, -scored.to(exact.dtype))
    return total, gradient.to(logits.dtype)


def _split_losses(
    logits: Tensor, labels: Tensor, ignored: int, team: Team, first: int, classes: int
) -> tuple[Tensor, Tensor]:
    """The same from this rank's classes, which start at `first`. Ranks trade two numbers a row."""
    exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scored, targets = (labels != ignored).unsqueeze(1), labels.unsqueeze(1) - first
    is_target = (torch.arange(logits.shape[1], device=logits.device) == targets) & scored
    # A label that no rank has stays as it is, and so still fails.
    is_stray = scored & ((targets < -first) | (targets >= classes - first))
    mine = is_target.any(1, keepdim=True)
    picked = torch.where(mine, exact.gather(1, torch.where(mine | is_stray, targets, 0)), 0)
    everyones = gathered(
        torch.stack([exact.logsumexp(1, keepdim=True), picked]).unsqueeze(0), 0, team
    )
    log_mass, picked = everyones[:, 0].logsumexp(0), everyones[:, 1].sum(0)
    gradient = (exact - log_mass).exp() * scored - is_target.to(exact.dtype)
    return torch.where(scored, log_mass - picked, 0).sum(), gradient.to(logits.dtype)


class _ChunkedLoss(torch.autograd.Function):
    """The sum's gradient is known but for a factor, so it is made while the logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, layer: Any, wanted: list[bool]
    ) -> Tensor:
        device = hidden.device.type
        mixed = (
            not hidden.is_meta
            and torch.is_autocast_enabled(device)
            and weight.dtype != torch.float64
        )
        dtype = torch.get_autocast_dtype(device) if mixed else weight.dtype
        exact = torch.promote_types(dtype, torch.float32)
        if hidden.is_cpu and dtype != exact and not compat.cpu_multiplies_in(dtype):
            dtype = exact  # The products would be widened, so rounding the logits only costs time.
        inputs, matrix = hidden.to(dtype), weight.to(dtype)
        total = hidden.new_zeros((), dtype=exact)
        to_hidden = torch.empty_like(inputs) if wanted[0] else None
        to_weight = torch.zeros_like(weight, dtype=exact) if wanted[1] else None
        losses = layer.losses if any(wanted) else layer.eager_losses()
        rows, team = layer.rows_in_chunk(hidden), layer.team
        first = team.share(layer.out_features).start
        how = (layer.ignore_index, *((team, first, layer.out_features) if team.size > 1 else ()))
        room = inputs.new_empty(rows, len(matrix))
        for start in range(0, len(inputs), rows):
            part = slice(start, start + rows)
            # Given a place for its result, a product is left alone by autocast.
            logits = torch.mm(inputs[part], matrix.T, out=room[: len(labels[part])])
            loss, to_logits = losses(logits, labels[part], *how)
            total += loss
            if to_hidden is not None:
                torch.mm(to_logits, matrix, out=to_hidden[part])
            if to_weight is not None and dtype == exact:
                to_weight.addmm_(to_logits.T, inputs[part])
            elif to_weight is not None:
                to_weight += to_logits.T @ inputs[part]
        ctx.save_for_backward(to_hidden, to_weight)
        ctx.dtypes, ctx.team = (hidden.dtype, weight.dtype), team
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.team.size > 1:  # These logits are part of every rank's loss.
            factor = summed(factor, ctx.team)
        gradients = [
            None if gradient is None else (gradient.to(factor.dtype) * factor).to(dtype)
            for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None, None


class LinearCrossEntropy(nn.Linear, Fused):
    """An output layer without a bias. It gives logits, or with labels their summed cross-entropy.

    `chunk` is the number of rows whose logits exist at one time. It changes memory and speed only.
    """

    def __init__(
        self, width: int, classes: int, ignore_index: int = -100, chunk: int | None = None
    ) -> None:
        super().__init__(width, classes, bias=False)
        self.ignore_index, self.chunk = ignore_index, chunk
        self.team = Team()
        self._compiled: Callable[..., tuple[Tensor, Tensor]] | None = None

    def eager_losses(self) -> Callable[..., tuple[Tensor, Tensor]]:
        return _losses if self.team.size == 1 else _split_losses

    def losses(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return (self._compiled or self.eager_losses())(*arguments)

    def compile_kernels(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        self._compiled = compile(self.eager_losses())

    def rows_in_chunk(self, hidden: Tensor) -> int:
        """Equal chunks where the rows divide, so that one compiled kernel serves them all."""
        logits = _CHUNK_LOGITS_ON_CPU if hidden.is_cpu else _CHUNK_LOGITS
        most = self.chunk or max(128, logits // self.out_features)
        chunks = max(1, -(-len(hidden) // most))
        return max(1, -(-len(hidden) // chunks))

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        weight, team = compat.to_local(self.weight), self.team
        if labels is None:
            logits = F.linear(input, weight)
            return gathered_shares(logits, -1, self.out_features, team) if team.size > 1 else logits
        if labels.shape != input.shape[:-1]:
            raise ValueError(f"Labels of shape {labels.shape} do not fit inputs of {input.shape}.")
        wanted = [torch.is_grad_enabled() and t.requires_grad for t in (input, self.weight)]
        rows = input.reshape(-1, input.shape[-1])
        return _ChunkedLoss.apply(rows, weight, labels.reshape(-1).long(), self, wanted)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_compiled": None}  # Compiled code cannot be pickled.
