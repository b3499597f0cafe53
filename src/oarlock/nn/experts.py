"""A mixture-of-experts layer that drops no token."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.distributed.collectives import GroupInfo, all_gather_uneven, all_to_all
from oarlock.random.activation_sharding import ActivationSharding


class GroupedExperts(nn.Module):
    """SwiGLU networks, with their matrices stacked."""

    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(count, 2 * hidden, width))
        self.down = nn.Parameter(torch.empty(count, width, hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.gate_up, self.down):
            nn.init.uniform_(weight, -(weight.shape[2] ** -0.5), weight.shape[2] ** -0.5)

    def is_compilable(self) -> bool:
        """The compiler knows the grouped product only in bf16. Without it, sizes are read."""
        dtype = _compute_dtype(self.down)
        return dtype == torch.bfloat16 and compat.has_grouped_matmul(self.down, dtype)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """The first `counts[0]` rows go through this rank's first expert, and so on."""
        gate, up = _grouped(rows, compat.to_local(self.gate_up), counts).chunk(2, -1)
        return _grouped(F.silu(gate) * up, compat.to_local(self.down), counts)


def _compute_dtype(weights: Tensor) -> torch.dtype:
    kind = weights.device.type
    if torch.is_autocast_enabled(kind) and weights.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return weights.dtype


def _grouped(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    if rows.is_meta:
        return rows @ weights[0].T
    weights = weights.to(_compute_dtype(weights))
    rows = rows.to(weights.dtype)
    if len(rows) and compat.has_grouped_matmul(weights, weights.dtype):
        return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    # An expert with no rows runs too, or the graph would differ between ranks.
    pairs = zip(rows.split(counts.tolist()), weights.unbind(), strict=True)
    return torch.cat([some @ weight.T for some, weight in pairs])


def _inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


def _add_load(total: Tensor, load: Tensor) -> None:
    if not compat.is_in_backward():  # Recomputation adds no load.
        total += load


# As an operator it asks each time that compiled code runs, and not once as that is traced.
_add_load_compiled = torch.library.custom_op("oarlock::add_load", _add_load, mutates_args=["total"])


class MixtureOfExperts(nn.Module):
    """Sends each token of `[..., width]` to the `top_k` experts with the highest biased scores.

    The bias steers the choice only, never the weights of the mix. Once a step it moves by
    `balance_rate` towards an even load. Oarlock does that from the loads of the global batch; in a
    loop of your own, call `balance`. A `shared` expert of that hidden size takes every token.

    The chosen scores weigh the mix. With `normalise`, the default for a `top_k` above 1, they are
    first made to sum to 1.
    """

    routing_bias: Tensor

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        top_k: int = 2,
        shared: int = 0,
        balance_rate: float = 1e-3,
        scoring: Literal["sigmoid", "softmax"] = "sigmoid",
        normalise: bool | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= top_k <= experts:
            raise ValueError(f"top_k is {top_k}, but it should be from 1 to experts ({experts})")
        self.count = experts
        self.top_k = top_k
        self.balance_rate = balance_rate
        # A lone weight that was normalised would give the router no gradient.
        self.scoring = scoring
        self.normalise = top_k > 1 if normalise is None else normalise
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = GroupedExperts(experts, width, hidden)
        self.shared_gate_up = nn.Linear(width, 2 * shared, bias=False) if shared else None
        self.shared_down = nn.Linear(shared, width, bias=False) if shared else None
        # Without a bias that moves, softmax routing has the weights that it has elsewhere.
        is_saved = scoring == "sigmoid" or bool(balance_rate)
        self.register_buffer("routing_bias", torch.zeros(experts), persistent=is_saved)
        self.load: Tensor | None = None
        """The tokens that each expert has had in training since the last `balance`."""
        self.group = GroupInfo()
        self.tensor_group = GroupInfo()
        self.sharding = ActivationSharding()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Tokens where `mask` is false, such as padding, do not count towards the load."""
        rows = x.reshape(-1, x.shape[-1])
        team = self.tensor_group
        if (
            mask is not None
            and self.sharding.in_sequence_parallel_block
            and mask.shape[1] != x.shape[1]
        ):
            mask = mask.chunk(team.size, 1)[team.rank]
        counted = None if mask is None else mask.reshape(-1)
        if team.size == 1 or self.sharding.in_sequence_parallel_block:
            return self._mixed(rows, counted).view(x.shape)
        # Tensor ranks have the same tokens, so each takes a share.
        share = team.shard_range(len(rows))
        mine = slice(share.start, share.stop)
        mixed = self._mixed(rows[mine], None if counted is None else counted[mine])
        return all_gather_uneven(mixed, 0, len(rows), team).view(x.shape)

    def _mixed(self, rows: Tensor, counted: Tensor | None) -> Tensor:
        mixed = self._routed(rows, counted)
        if self.shared_gate_up is not None and self.shared_down is not None:
            gate, up = self.shared_gate_up(rows).chunk(2, -1)
            mixed = mixed + self.shared_down(F.silu(gate) * up)
        return mixed

    def _routed(self, rows: Tensor, counted: Tensor | None) -> Tensor:
        weights, chosen = self._route(rows)
        counts = self._tally(chosen)
        if self.training and not rows.is_meta:
            if self.load is None:
                self.load = torch.zeros_like(counts)
            add_load = _add_load_compiled if torch.compiler.is_compiling() else _add_load
            add_load(self.load, counts if counted is None else self._tally(chosen, counted))
        order = chosen.flatten().argsort(stable=True)
        rows = rows.index_select(0, order // self.top_k)
        if torch.compiler.is_compiling() and self.group.size == 1 and self.experts.is_compilable():
            outputs = self.experts(rows, counts)
        else:
            outputs = self._dispatched(rows, counts)
        outputs = outputs.index_select(0, _inverse(order)).view(*chosen.shape, rows.shape[1])
        return (outputs * weights.unsqueeze(-1)).sum(1).to(outputs.dtype)

    def _route(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """In fp32 at least, because rounding would change the choice."""
        exact = torch.promote_types(rows.dtype, torch.float32)
        with torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
            scores = F.linear(rows.to(exact), self.router.weight.to(exact))
        scores = scores.sigmoid() if self.scoring == "sigmoid" else scores.softmax(-1)
        chosen = (scores.detach() + self.routing_bias).topk(self.top_k).indices
        weights = scores.gather(1, chosen)
        if self.normalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return weights, chosen

    def _tally(self, chosen: Tensor, counted: Tensor | None = None) -> Tensor:
        ones = (
            torch.ones_like(chosen)
            if counted is None
            else counted.long()[:, None].expand_as(chosen)
        )
        return chosen.new_zeros(self.count).scatter_add_(0, chosen.flatten(), ones.flatten())

    @compat.disable_dynamo
    def _dispatched(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Takes rows, sorted by expert, to the ranks that have those experts, and back."""
        team = self.group
        if team.size == 1:
            return self.experts(rows, counts)
        each = [self.count // team.size] * team.size
        arriving = all_to_all(counts, each, each, team)
        sent, received = torch.stack([counts, arriving]).view(2, team.size, -1).sum(2).tolist()
        experts = torch.arange(self.count, device=rows.device) % each[0]
        order = experts.repeat_interleave(arriving, output_size=sum(received)).argsort(stable=True)
        rows = all_to_all(rows, sent, received, team).index_select(0, order)
        outputs = self.experts(rows, arriving.view(team.size, -1).sum(0))
        return all_to_all(outputs.index_select(0, _inverse(order)), received, sent, team)

    @torch.no_grad()
    def balance(self) -> None:
        if self.load is not None and self.balance_rate:
            excess = self.load * self.count - self.load.sum()
            self.routing_bias.sub_(
                excess.sign().to(self.routing_bias.dtype), alpha=self.balance_rate
            )
        self.load = None
