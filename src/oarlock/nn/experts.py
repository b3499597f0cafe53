"""A mixture-of-experts layer that drops no token, and balances its load without an auxiliary loss.

The layer routes each token, sorts the tokens by expert, and runs all experts as grouped matrix
products. Under expert parallelism, `parallel.expert_parallel` spreads the experts over a group of
ranks, and `token_dispatch` sends each token to its experts and back by all-to-all.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oarlock import compat
from oarlock.nn.token_dispatch import ExpertGroup, count_tokens, mix_experts
from oarlock.split.local import from_local, to_local
from oarlock.split.state import state


class Experts(nn.Module):
    """Holds `count` SwiGLU networks, whose matrices are stacked along the first dimension."""

    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(count, 2 * hidden, width))
        self.down = nn.Parameter(torch.empty(count, width, hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises each matrix as `nn.Linear` initialises its weight."""
        for weight in (self.gate_up, self.down):
            bound = weight.shape[2] ** -0.5
            nn.init.uniform_(weight, -bound, bound)

    def is_compilable(self) -> bool:
        """Returns whether `forward` can be part of a compiled graph.

        The compiler supports `F.grouped_mm` only in bf16. The fallback without it reads the number
        of rows for each expert on the host, which a compiled graph cannot do.
        """
        dtype = _compute_dtype(self.down)
        return dtype == torch.bfloat16 and compat.has_grouped_matmul(self.down, dtype)

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Passes the first `counts[0]` rows through this rank's first expert, and so on."""
        gate, up = _grouped_linear(rows, compat.to_local(self.gate_up), counts).chunk(2, -1)
        return _grouped_linear(F.silu(gate) * up, compat.to_local(self.down), counts)


def _compute_dtype(weights: Tensor) -> torch.dtype:
    """Returns the dtype in which a linear layer with these weights would compute."""
    device_type = weights.device.type
    if torch.is_autocast_enabled(device_type) and weights.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return weights.dtype


def _grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Applies `weights[0]` to the first `counts[0]` rows, `weights[1]` to the next, and so on."""
    if rows.is_meta:
        return rows @ weights[0].T
    weights = weights.to(_compute_dtype(weights))
    rows = rows.to(weights.dtype)
    if len(rows) and compat.has_grouped_matmul(weights, weights.dtype):
        return F.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    # An expert with no rows runs too, or the graph would differ between ranks.
    pairs = zip(rows.split(counts.tolist()), weights.unbind(), strict=True)
    return torch.cat([expert_rows @ weight.T for expert_rows, weight in pairs])


def _add_load(total: Tensor, load: Tensor) -> None:
    """Adds to the experts' load, unless the forward pass is only being recomputed."""
    if not compat.is_in_backward():
        total += load


# Compiled code calls `_add_load` as a custom operator. `is_in_backward` is then checked on every
# call, and not just once during tracing.
_add_load_op = torch.library.custom_op("oarlock::add_load", _add_load, mutates_args=["total"])


class MixtureOfExperts(nn.Module):
    """Sends each token of `[..., width]` to the `top_k` experts with the highest biased scores.

    The output is the sum of those experts' outputs, weighted by their scores. Each expert has a
    bias, which is added to its score only for choosing the experts, and not for weighting them.
    Once a step, `balance` lowers the bias of the experts that had more tokens than average, and
    raises that of the experts that had fewer. Oarlock calls it with the counts of the global batch.
    In a loop of your own, call it yourself.

    Args:
        width: The size of a token.
        hidden: The hidden size of each expert, which is a SwiGLU network.
        experts: The number of experts.
        top_k: The number of experts that each token goes to.
        shared: The hidden size of an extra expert that takes every token, or 0 for none.
        balance_rate: How far each expert's bias moves in a step.
        scoring: The function that turns the router's logits into scores.
        normalise: Whether a token's chosen scores are scaled to sum to 1. By default they are if
            `top_k` is above 1.

    Attributes:
        load: The number of tokens that each expert has had in training since the last `balance`.
        group: The ranks over which the experts are spread. The engine sets it.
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
        self.scoring = scoring
        # A single weight that was normalised would always be 1, and give the router no gradient.
        self.normalise = top_k > 1 if normalise is None else normalise
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = Experts(experts, width, hidden)
        self.shared_gate_up = nn.Linear(width, 2 * shared, bias=False) if shared else None
        self.shared_down = nn.Linear(shared, width, bias=False) if shared else None
        # With softmax scores and no balancing, the bias stays zero and is left out of `state_dict`.
        # The layer then has the same state as such a layer has in other libraries.
        is_saved = scoring == "sigmoid" or bool(balance_rate)
        self.register_buffer("routing_bias", torch.zeros(experts), persistent=is_saved)
        self.load: Tensor | None = None
        self.group = ExpertGroup()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Returns a tensor of the shape of `x`.

        Tokens where `mask` is false, such as padding, are processed but do not count as load.
        """
        if x.ndim == 1 or state.tensor.size == state.context.size == 1:
            return self._add_shared(self._run_routed_experts(x, *self._route(x), mask), x)
        # The ranks of both axes divide up the tokens.
        dim = int(x.ndim > 2)
        tokens = (dim, x.shape[dim])
        local = to_local(x, dim, dim)
        if x.shape[dim] >= state.tensor.size * state.context.size:
            x = from_local(local, tokens, tokens)
        weights, chosen = (to_local(part, dim, dim) for part in self._route(x))
        own_mask = None if mask is None else to_local(mask.reshape(x.shape[:-1]), dim, dim)
        routed = self._run_routed_experts(local, weights, chosen, own_mask)
        output = self._add_shared(from_local(routed, tokens, tokens), x)
        if state.sequence_parallel:
            return output
        return from_local(to_local(output, None, dim), None, tokens)

    def _add_shared(self, routed: Tensor, x: Tensor) -> Tensor:
        """Adds the output of the shared expert, if there is one."""
        if self.shared_gate_up is None or self.shared_down is None:
            return routed
        gate, up = self.shared_gate_up(x).chunk(2, -1)
        return routed + self.shared_down(F.silu(gate) * up)

    def _run_routed_experts(
        self, x: Tensor, weights: Tensor, chosen: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Returns, for each token, the weighted sum of the outputs of its chosen experts."""
        rows = x.reshape(-1, x.shape[-1])
        weights = weights.reshape(-1, self.top_k)
        chosen = chosen.reshape(-1, self.top_k)
        mask = None if mask is None else mask.reshape(-1)
        counts = count_tokens(chosen, self.count)
        if self.training and not rows.is_meta:
            if self.load is None:
                self.load = torch.zeros_like(counts)
            add_load = _add_load_op if torch.compiler.is_compiling() else _add_load
            add_load(self.load, counts if mask is None else count_tokens(chosen, self.count, mask))
        is_compilable = torch.compiler.is_compiling() and self.experts.is_compilable()
        mixed = mix_experts(self.experts, rows, chosen, weights, counts, self.group, is_compilable)
        return mixed.view(x.shape)

    def _route(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each token's weights and the indices of its experts, both as `[..., top_k]`."""
        # The scores are at least fp32, because rounding could change which experts are chosen.
        dtype = torch.promote_types(rows.dtype, torch.float32)
        with torch.autocast("cpu" if rows.is_meta else rows.device.type, enabled=False):
            scores = F.linear(rows.to(dtype), self.router.weight.to(dtype))
        scores = scores.sigmoid() if self.scoring == "sigmoid" else scores.softmax(-1)
        chosen = (scores.detach() + self.routing_bias).topk(self.top_k).indices
        weights = scores.gather(-1, chosen)
        if self.normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights, chosen

    @torch.no_grad()
    def balance(self) -> None:
        """Moves each expert's bias by `balance_rate` towards an even load, and clears `load`."""
        if self.load is not None and self.balance_rate:
            excess = self.load * self.count - self.load.sum()
            direction = excess.sign().to(self.routing_bias.dtype)
            self.routing_bias.sub_(direction, alpha=self.balance_rate)
        self.load = None
