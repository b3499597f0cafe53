"""Optimizers that update only the rows of a table that a step used, and keep state for each row."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor

from oarlock.cpu.memory import empty_for_lookups
from oarlock.distributed.shards import LocalShard, ShardPiece
from oarlock.errors import InputError
from oarlock.optim.lr_scheduler import GroupScheduler
from oarlock.optim.muon.optimizer import Muon
from oarlock.random import stateless
from oarlock.random.seeds import derive_key
from oarlock.settings import Settings, schema

_COUNTERPARTS = {
    torch.optim.SGD: "sgd",
    torch.optim.Adagrad: "adagrad",
    torch.optim.Adam: "adam",
    torch.optim.AdamW: "adam",
    Muon: "adam",
}
# PyTorch's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1e-3},
    "adagrad": {"lr": 1e-2, "eps": 1e-10},
    "rowwise_adagrad": {"lr": 1e-2, "eps": 1e-10},
    "adam": {"lr": 1e-3, "eps": 1e-8, "betas": (0.9, 0.999)},
}


def _options(
    path: str, entry: schema.TableConfig, settings: Settings
) -> tuple[str, dict[str, Any]]:
    """Without an optimizer of its own, a table has the sparse form of the run's."""
    kind = entry.optimizer or _COUNTERPARTS.get(settings.optimizer.target())
    if kind is None:
        raise InputError(
            f"tables: {settings.optimizer.name} has no sparse form for {path}. "
            "Add tables=[{optimizer: rowwise_adagrad, lr: 0.1}], or sgd, adagrad or adam."
        )
    options = dict(_DEFAULTS[kind])
    arguments = settings.optimizer.arguments
    if settings.optimizer.target() is Muon:
        rate = arguments.get("lr") if arguments.get("adamw_lr") is None else arguments["adamw_lr"]
        arguments = arguments | {"lr": rate, "eps": arguments.get("adamw_eps")}
    for name in ("lr", "eps", "betas"):
        own = getattr(entry, name)
        runs = arguments.get(name)
        if own is not None and name not in options:
            raise InputError(f"tables: {name} has no effect on {path}, whose optimizer is {kind}.")
        given = runs if own is None and entry.optimizer is None else own
        options |= {name: given} if given is not None and name in options else {}
    return kind, options


class RowOptimizerState(TypedDict):
    optimizer: str
    updates: int
    tensors: dict[str, LocalShard]


class RowOptimizer:
    """For one table. `rows` is this rank's part of it, or None where another stage has it."""

    def __init__(self, name: str, entry: schema.TableConfig, rows: Any, settings: Settings) -> None:
        self.path = name.removesuffix(".weight")
        self.rows = rows
        self.kind, self._options = _options(self.path, entry, settings)
        self._schedule = entry.schedule or settings.schedule
        self._key = derive_key(settings.seed, name)
        self.updates = 0
        self._state: dict[str, Tensor] = {}
        if rows is not None:
            local = rows.local
            exact = torch.promote_types(rows.local.dtype, torch.float32)
            names = {"sgd": [], "adam": ["exp_avg", "exp_avg_sq"]}.get(self.kind, ["sum"])
            shape = local.shape[:1] if self.kind == "rowwise_adagrad" else local.shape
            self._state = {
                key: empty_for_lookups(shape, exact, local.device).zero_() for key in names
            }

    def set_length(self, steps: int) -> None:
        self.rates = GroupScheduler(self._schedule, self._options, steps)

    def parts(self) -> dict[str, LocalShard]:
        """Its state, as this rank's parts of tensors that have a row for each of the table's."""
        return {
            key: LocalShard(
                (self.rows.table.rows, *state.shape[1:]),
                state,
                [ShardPiece((self.rows.mine.start, 0)[: state.ndim], state)] if len(state) else [],
            )
            for key, state in self._state.items()
        }

    def state_dict(self) -> RowOptimizerState:
        return {"optimizer": self.kind, "updates": self.updates, "tensors": self.parts()}

    def load_state_dict(self, state: RowOptimizerState) -> None:
        self.updates = state["updates"]
        for key, shard in state["tensors"].items():
            self._state[key].copy_(shard.local)

    def step(self, step: int, validation_losses: Mapping[int, float]) -> None:
        self.updates += 1
        if self.rows is None:
            return
        options = self._options | self.rates.options_at(step, validation_losses)
        local = self.rows.local
        touched = self.rows.touched
        gradient = self.rows.gradient
        change = getattr(self, f"_{self.kind}")(touched, gradient, options)
        if local.dtype == change.dtype:
            local.index_add_(0, touched, change)  # With an alpha, a CPU takes twice as long.
        else:
            exact = local.index_select(0, touched).to(change.dtype).add_(change)
            keys = (
                stateless.mix32((touched + self.rows.mine.start).int())
                ^ derive_key(self._key, step) >> 33
            )
            local.index_copy_(0, touched, _rounded_at_random(exact, local.dtype, keys))

    def _sgd(self, touched: Tensor, gradient: Tensor, options: Mapping[str, Any]) -> Tensor:
        return gradient * -options["lr"]

    def _adagrad(self, touched: Tensor, gradient: Tensor, options: Mapping[str, Any]) -> Tensor:
        squares = self._state["sum"].index_select(0, touched).to(gradient.dtype)
        self._store("sum", touched, squares.addcmul_(gradient, gradient))
        divisors = squares.sqrt_().add_(options["eps"])
        return torch.div(gradient, divisors, out=divisors).mul_(-options["lr"])

    def _rowwise_adagrad(
        self, touched: Tensor, gradient: Tensor, options: Mapping[str, Any]
    ) -> Tensor:
        mean_squares = torch.linalg.vector_norm(gradient, dim=1).square_() / gradient.shape[1]
        squares = self._state["sum"].index_select(0, touched) + mean_squares
        self._store("sum", touched, squares)
        return gradient * (-options["lr"] / squares.sqrt_().add_(options["eps"]))[:, None]

    def _adam(self, touched: Tensor, gradient: Tensor, options: Mapping[str, Any]) -> Tensor:
        """As `torch.optim.SparseAdam`: the moments of other rows do not decay."""
        first, second = options["betas"]
        mean, square = (
            state.index_select(0, touched).to(gradient.dtype) for state in self._state.values()
        )
        # Momentum must not move a row that only padding has looked up. Leaving such rows out would
        # wait for the device, so they get weights of 0.
        used = gradient.any(1, keepdim=True).to(gradient.dtype)
        self._store("exp_avg", touched, mean.lerp_(gradient, used * (1 - first)))
        self._store("exp_avg_sq", touched, square.lerp_(gradient.square(), used * (1 - second)))
        correction = math.sqrt(1 - second**self.updates) / (1 - first**self.updates)
        divisors = square.sqrt_().add_(options["eps"] + (1 - used))
        return mean.div_(divisors).mul_(used * (-options["lr"] * correction))

    def _store(self, key: str, touched: Tensor, values: Tensor) -> None:
        self._state[key].index_copy_(0, touched, values.to(self._state[key].dtype))


def _rounded_at_random(exact: Tensor, dtype: torch.dtype, keys: Tensor) -> Tensor:
    """To either neighbour, and right on average. Rounding to the nearest loses small updates."""
    near = exact.to(dtype)
    error = exact - near
    far = near.nextafter(torch.where(error > 0, math.inf, -math.inf).to(dtype))
    chance = error / (far.to(exact.dtype) - near)
    return torch.where(stateless.uniform(keys, exact.shape[1:], exact.dtype) < chance, far, near)
