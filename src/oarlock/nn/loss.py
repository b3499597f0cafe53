"""A linear layer and cross-entropy in one, which never holds all the logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.cpu import tiled_loss
from oarlock.cpu.upcast import needs_upcast
from oarlock.distributed.collectives import GroupInfo, all_gather, all_gather_uneven, all_reduce
from oarlock.nn.fused import Fused

_CHUNK_LOGITS = 2**27  # Enough to keep a GPU busy.
_LEAST_ROWS = 256  # With fewer, the products wait for the weights to be read.


def _losses(logits: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """A chunk's summed loss and the logits' gradient, in a form that compiles to one kernel."""
    exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scored = (labels != ignored).unsqueeze(1)
    targets = torch.where(scored, labels.unsqueeze(1), 0)
    largest = exact.amax(1, keepdim=True)
    picked = exact.gather(1, targets)
    weights = (exact - largest).exp()
    mass = weights.sum(1, keepdim=True)
    total = torch.where(scored, mass.log() + largest - picked, 0).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets
    gradient = weights * (scored / mass) - (is_target & scored).to(exact.dtype)
    return total, gradient.to(logits.dtype)


def _softmax_in_place(logits: Tensor, scored: Tensor, targets: Tensor, hits: Tensor) -> Tensor:
    """Makes scored rows their softmax, less 1 at each target that `hits`. Returns log-masses."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    is_tiled = tiled_loss.applies_to(logits)
    rows = tiled_loss.rows_in_tile(logits) if is_tiled else len(logits)
    peaks = []
    masses = []
    for tile, target, count, less in zip(
        *(whole.split(rows) for whole in (logits, targets, scored.to(dtype), -hits.to(dtype))),
        strict=True,
    ):
        exact = tile.to(dtype)
        peaks.append(exact.amax(1, keepdim=True))
        exact.sub_(peaks[-1])
        weights = tiled_loss.exp_(exact) if is_tiled else exact.exp_()
        masses.append(weights.sum(1, keepdim=True))
        weights.mul_(count / masses[-1]).scatter_add_(1, target, less)
        if exact is not tile:
            tile.copy_(exact)
    return torch.cat(masses).log() + torch.cat(peaks)


def _losses_in_place(logits: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """The same without a compiler."""
    scored = (labels != ignored).unsqueeze(1)
    targets = torch.where(scored, labels.unsqueeze(1), 0)
    picked = logits.gather(1, targets)
    losses = _softmax_in_place(logits, scored, targets, scored) - picked
    return torch.where(scored, losses, 0).sum(), logits


def _split_losses(
    logits: Tensor, labels: Tensor, ignored: int, team: GroupInfo, first: int, classes: int
) -> tuple[Tensor, Tensor]:
    """The same from this rank's classes, which start at `first`. Ranks trade two numbers a row."""
    exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scored = (labels != ignored).unsqueeze(1)
    targets = labels.unsqueeze(1) - first
    # A label that no rank has stays as it is, and so still fails.
    is_stray = scored & ((targets < -first) | (targets >= classes - first))
    mine = scored & (targets >= 0) & (targets < logits.shape[1])
    targets = torch.where(mine | is_stray, targets, 0)
    picked = torch.where(mine, exact.gather(1, targets), 0)
    is_compiling = torch.compiler.is_compiling()
    if is_compiling:
        own_mass = exact.logsumexp(1, keepdim=True)
    else:
        own_mass = _softmax_in_place(exact, scored, targets, torch.zeros_like(mine))
    everyones = all_gather(torch.stack([own_mass, picked]).unsqueeze(0), 0, team)
    log_mass = everyones[:, 0].logsumexp(0)
    picked = everyones[:, 1].sum(0)
    if is_compiling:
        is_target = (torch.arange(logits.shape[1], device=logits.device) == targets) & mine
        gradient = (exact - log_mass).exp() * scored - is_target.to(exact.dtype)
    else:
        share = (own_mass - log_mass).exp()
        gradient = exact.mul_(share).scatter_add_(1, targets, -mine.to(exact.dtype))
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
        if hidden.is_cpu and dtype != exact and needs_upcast(dtype):
            dtype = exact  # The products would be widened, so rounding the logits only costs time.
        inputs = hidden.to(dtype)
        matrix = weight.to(dtype)
        total = hidden.new_zeros((), dtype=exact)
        to_hidden = torch.empty_like(inputs) if wanted[0] else None
        to_weight = torch.zeros_like(weight, dtype=exact) if wanted[1] else None
        losses = layer.kernel(hidden, is_training=any(wanted))
        rows = layer.rows_in_chunk(hidden)
        team = layer.group
        first = team.shard_range(layer.out_features).start
        how = (layer.ignore_index, *((team, first, layer.out_features) if team.size > 1 else ()))
        spare = tiled_loss.padding(len(matrix)) if tiled_loss.applies_to(hidden) else 0
        room = inputs.new_empty(min(rows, len(inputs)), len(matrix) + spare)[:, : len(matrix)]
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
        ctx.dtypes = (hidden.dtype, weight.dtype)
        ctx.team = team
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.team.size > 1:  # These logits are part of every rank's loss.
            factor = all_reduce(factor, ctx.team)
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
        self.ignore_index = ignore_index
        self.chunk = chunk
        self.group = GroupInfo()
        self._compiled: Callable[..., tuple[Tensor, Tensor]] | None = None

    def compile_kernels(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        self._compiled = compile(_losses if self.group.size == 1 else _split_losses)

    def kernel(self, hidden: Tensor, is_training: bool) -> Callable[..., tuple[Tensor, Tensor]]:
        if torch.compiler.is_compiling():  # As part of something larger.
            return _split_losses if self.group.size > 1 else _losses
        # The tiled one is faster. Evaluation's last batch would compile it again.
        if self._compiled and is_training and not tiled_loss.applies_to(hidden):
            return self._compiled
        return _split_losses if self.group.size > 1 else _losses_in_place

    def rows_in_chunk(self, hidden: Tensor) -> int:
        """Equal chunks where the rows divide, so that one compiled kernel serves them all."""
        logits = tiled_loss.CHUNK_LOGITS if tiled_loss.applies_to(hidden) else _CHUNK_LOGITS
        most = self.chunk or max(_LEAST_ROWS, logits * self.group.size // self.out_features)
        chunks = max(1, -(-len(hidden) // most))
        return max(1, -(-len(hidden) // chunks))

    def forward(self, input: Tensor, labels: Tensor | None = None) -> Tensor:
        weight = compat.to_local(self.weight)
        team = self.group
        if labels is None:
            logits = F.linear(input, weight)
            return (
                all_gather_uneven(logits, -1, self.out_features, team) if team.size > 1 else logits
            )
        if labels.shape != input.shape[:-1]:
            raise ValueError(f"Labels of shape {labels.shape} do not fit inputs of {input.shape}.")
        wanted = [torch.is_grad_enabled() and t.requires_grad for t in (input, self.weight)]
        rows = input.reshape(-1, input.shape[-1])
        return _ChunkedLoss.apply(rows, weight, labels.reshape(-1).long(), self, wanted)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_compiled": None}  # Compiled code cannot be pickled.
