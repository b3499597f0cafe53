"""The state of the tables' optimizers, into a snapshot and out of a checkpoint."""

from collections.abc import Collection

from oarlock.checkpoint.reader import Checkpoint
from oarlock.checkpoint.snapshot import Snapshot
from oarlock.errors import InputError
from oarlock.optim.optimizer import Optimizer

_PREFIX = "table_optimizer/"


def capture(optimizer: Optimizer, snapshot: Snapshot) -> None:
    tables = optimizer.tables.items()
    snapshot.run["tables"] = {n: {"optimizer": t.kind, "updates": t.updates} for n, t in tables}
    for name, table in tables:
        snapshot.shared |= {f"{_PREFIX}{name}/{key}": part for key, part in table.parts().items()}


def restore(
    optimizer: Optimizer, checkpoint: Checkpoint, only: Collection[str] | None = None
) -> None:
    """In place, because a second copy may not fit. A table that was frozen starts afresh."""
    for name, table in optimizer.tables.items():
        saved = checkpoint.run["tables"].get(name)
        if saved is None or (only is not None and name not in only):
            continue
        if saved["optimizer"] != table.kind:
            raise InputError(
                f"{checkpoint.location} has the state of {saved['optimizer']} for the table "
                f"{table.path}, which {table.kind} cannot use. Start a new run with init_from."
            )
        table.updates = saved["updates"]
        for key, part in table.parts().items():
            checkpoint.read_into(f"{_PREFIX}{name}/{key}", part)
