"""Sparse optimizers for embedding tables (`oarlock.nn.Table`).

A step updates only the rows that it looked up, and the state of those rows. Each rank does this for
the rows that it holds. `parallel.table_lookup` collects their gradients.
"""

import math
from collections.abc import Mapping
from typing import Any, Protocol, TypedDict

import torch
from torch import Tensor

from oarlock.cpu.memory import empty_for_lookups
from oarlock.distributed.shards import LocalShard, ShardPiece
from oarlock.errors import InputError
from oarlock.nn.table import Table
from oarlock.optim.lr_scheduler import GroupScheduler
from oarlock.optim.muon.optimizer import Muon
from oarlock.optim.validation_history import ValidationHistory
from oarlock.random import stateless
from oarlock.random.seeds import derive_key
from oarlock.settings import Settings, schema

# The sparse optimizer that a table gets by default, for each optimizer of the run.
_SPARSE_COUNTERPARTS = {
    torch.optim.SGD: "sgd",
    torch.optim.Adagrad: "adagrad",
    torch.optim.Adam: "adam",
    torch.optim.AdamW: "adam",
    Muon: "adam",
}
# The options that each sparse optimizer takes, with PyTorch's defaults.
_DEFAULT_OPTIONS: dict[str, dict[str, Any]] = {
    "sgd": {"lr": 1e-3},
    "adagrad": {"lr": 1e-2, "eps": 1e-10},
    "rowwise_adagrad": {"lr": 1e-2, "eps": 1e-10},
    "adam": {"lr": 1e-3, "eps": 1e-8, "betas": (0.9, 0.999)},
}
_STATE_KEYS = {
    "sgd": (),
    "adagrad": ("sum",),
    "rowwise_adagrad": ("sum",),
    "adam": ("exp_avg", "exp_avg_sq"),
}


class LocalRows(Protocol):
    """This rank's rows of a table. `parallel.table_lookup.TableShard` describes the attributes."""

    table: Table
    row_range: range
    replica_count: int
    touched_rows: Tensor | None
    gradient: Tensor | None

    @property
    def local(self) -> Tensor: ...


class RowOptimizerState(TypedDict):
    """The state of one table's optimizer.

    Attributes:
        optimizer: The kind of optimizer, such as "adagrad".
        updates: How many updates it has made.
        tensors: This rank's shard of each state tensor, which has a row for each row of the table.
    """

    optimizer: str
    updates: int
    tensors: dict[str, LocalShard]


def _resolve_optimizer(
    path: str, entry: schema.TableConfig, settings: Settings
) -> tuple[str, dict[str, Any]]:
    """Returns the kind of a table's optimizer, and its options.

    A table whose entry names no optimizer gets the sparse counterpart of the run's optimizer, and
    inherits the options of that optimizer which the entry does not set.
    """
    kind = entry.optimizer or _SPARSE_COUNTERPARTS.get(settings.optimizer.target())
    if kind is None:
        raise InputError(
            f"tables: {settings.optimizer.name} has no sparse form for {path}. "
            "Add tables=[{optimizer: rowwise_adagrad, lr: 0.1}], or sgd, adagrad or adam."
        )
    options = dict(_DEFAULT_OPTIONS[kind])
    inherited = settings.optimizer.arguments
    if settings.optimizer.target() is Muon:  # A table takes Muon's options for AdamW.
        rate = inherited.get("lr") if inherited.get("adamw_lr") is None else inherited["adamw_lr"]
        inherited = inherited | {"lr": rate, "eps": inherited.get("adamw_eps")}
    for name in ("lr", "eps", "betas"):
        value = getattr(entry, name)
        if value is not None and name not in options:
            raise InputError(f"tables: {name} has no effect on {path}, whose optimizer is {kind}.")
        if value is None and entry.optimizer is None:
            value = inherited.get(name)
        if value is not None and name in options:
            options[name] = value
    return kind, options


class RowOptimizer:
    """Updates the rows of one table that a step used, by SGD, Adagrad, row-wise Adagrad or Adam.

    Args:
        name: The name of the table's weight in the whole model.
        entry: The entry of the `tables` setting that matches the table.
        rows: This rank's rows, or None if another pipeline stage holds the table.

    Attributes:
        path: The table's module path.
        kind: The name of the optimizer.
        updates: How many updates have been made. Skipped steps do not count.
    """

    def __init__(
        self, name: str, entry: schema.TableConfig, rows: LocalRows | None, settings: Settings
    ) -> None:
        self.path = name.removesuffix(".weight")
        self.rows = rows
        self.kind, self._options = _resolve_optimizer(self.path, entry, settings)
        self._schedule = entry.schedule or settings.schedule
        self._rounding_key = derive_key(settings.seed, name)
        self.updates = 0
        self._state: dict[str, Tensor] = {}
        if rows is not None:
            weight = rows.local
            dtype = torch.promote_types(weight.dtype, torch.float32)
            shape = weight.shape[:1] if self.kind == "rowwise_adagrad" else weight.shape
            for key in _STATE_KEYS[self.kind]:
                self._state[key] = empty_for_lookups(shape, dtype, weight.device).zero_()

    def set_total_steps(self, steps: int) -> None:
        """Starts the table's schedule afresh, for a run of this many steps."""
        self.scheduler = GroupScheduler(self._schedule, self._options, steps)

    def step(self, step: int, history: ValidationHistory) -> None:
        """Updates the rows of this rank that the step used."""
        self.updates += 1
        if self.rows is None:
            return
        options = self._options | self.scheduler.options_at(step, history)
        weight = self.rows.local
        touched = self.rows.touched_rows
        assert touched is not None
        # `_sgd`, `_adagrad`, `_rowwise_adagrad` and `_adam` each update the state of the touched
        # rows, and return the change to add to those rows.
        change = getattr(self, f"_{self.kind}")(touched, self.rows.gradient, options)
        if weight.dtype == change.dtype:
            # The change is already scaled by the learning rate, because on a CPU `index_add_` takes
            # twice as long with an `alpha`.
            weight.index_add_(0, touched, change)
            return
        # The table's dtype is not the gradient's, as with a bf16 table, so the new rows are rounded
        # stochastically. The rounding is keyed on the step and the row's id in the whole table, so
        # it is the same on every layout.
        exact = weight.index_select(0, touched).to(change.dtype).add_(change)
        row_keys = stateless.mix32((touched + self.rows.row_range.start).int())
        step_key = derive_key(self._rounding_key, step) >> 33
        rounded = _round_stochastically(exact, weight.dtype, row_keys ^ step_key)
        weight.index_copy_(0, touched, rounded)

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
        """Applies Adagrad with one accumulator per row, which sums the mean squared gradients."""
        mean_squares = torch.linalg.vector_norm(gradient, dim=1).square_() / gradient.shape[1]
        squares = self._state["sum"].index_select(0, touched) + mean_squares
        self._store("sum", touched, squares)
        return gradient * (-options["lr"] / squares.sqrt_().add_(options["eps"]))[:, None]

    def _adam(self, touched: Tensor, gradient: Tensor, options: Mapping[str, Any]) -> Tensor:
        """Applies Adam as `torch.optim.SparseAdam` does: unused rows' moments do not decay."""
        beta1, beta2 = options["betas"]
        mean = self._state["exp_avg"].index_select(0, touched).to(gradient.dtype)
        square = self._state["exp_avg_sq"].index_select(0, touched).to(gradient.dtype)
        # Momentum must not move a row that only padding has looked up, whose gradient is zero.
        # Leaving such rows out would wait for the device, so their changes are multiplied by 0.
        used = gradient.any(1, keepdim=True).to(gradient.dtype)
        self._store("exp_avg", touched, mean.lerp_(gradient, used * (1 - beta1)))
        self._store("exp_avg_sq", touched, square.lerp_(gradient.square(), used * (1 - beta2)))
        bias_correction = math.sqrt(1 - beta2**self.updates) / (1 - beta1**self.updates)
        divisors = square.sqrt_().add_(options["eps"] + (1 - used))
        return mean.div_(divisors).mul_(used * (-options["lr"] * bias_correction))

    def _store(self, key: str, touched: Tensor, values: Tensor) -> None:
        """Writes new values into the touched rows of a state tensor."""
        self._state[key].index_copy_(0, touched, values.to(self._state[key].dtype))

    def state_dict(self) -> RowOptimizerState:
        """Returns the optimizer's state on this rank. Its tensors are not copies."""
        tensors = {}
        if self.rows is not None:
            for key, state in self._state.items():
                whole_shape = (self.rows.table.rows, *state.shape[1:])
                offsets = (self.rows.row_range.start, 0)[: state.ndim]
                pieces = [ShardPiece(offsets, state)] if len(state) else []
                tensors[key] = LocalShard(whole_shape, state, pieces)
        return {"optimizer": self.kind, "updates": self.updates, "tensors": tensors}

    def load_state_dict(self, state: RowOptimizerState) -> None:
        """Loads the state of an optimizer of the same kind.

        The shards may be those that `state_dict` returned, filled in place.
        """
        self.updates = state["updates"]
        for key, shard in state["tensors"].items():
            self._state[key].copy_(shard.local)


def _round_stochastically(exact: Tensor, dtype: torch.dtype, keys: Tensor) -> Tensor:
    """Rounds each value up or down at random, so that the result is right on average.

    Rounding to the nearest value would lose small updates. `keys` has a random key for each row.
    """
    nearest = exact.to(dtype)
    error = exact - nearest
    other = nearest.nextafter(torch.where(error > 0, math.inf, -math.inf).to(dtype))
    chance_of_other = error / (other.to(exact.dtype) - nearest)
    draws = stateless.uniform(keys, exact.shape[1:], exact.dtype)
    return torch.where(draws < chance_of_other, other, nearest)
