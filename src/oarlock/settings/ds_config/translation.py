"""What is said of a translation, and the part of it that waits for the number of ranks."""

import json
import logging
import textwrap
from dataclasses import dataclass, field
from typing import Any

from oarlock.settings.schema import Settings

log = logging.getLogger(__name__)


@dataclass
class Translation:
    source: str
    rows: dict[str, tuple[Any, str]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    samples_per_rank: int | None = None
    passes: int | None = None

    def __str__(self) -> str:
        rows = {f"{key}={shown(value)}": why for key, (value, why) in self.rows.items()}
        lines = [f"  {setting:41} {why}" for setting, why in rows.items()]
        for remark in self.remarks:
            lines += textwrap.wrap(remark, 100, initial_indent="  ", subsequent_indent="    ")
        return "\n".join([f"{self.source} is translated:", *lines])


def fit_batch_to_ranks(settings: Settings, data_ranks: int, saved_size: int | None = None) -> None:
    """Settles a batch that was given for each rank. A resumed run keeps its `saved_size`."""
    translation = settings.ds_config
    batch = settings.batch
    if not isinstance(translation, Translation):
        return
    if (each := translation.samples_per_rank) is not None:
        batch.size = each * data_ranks
        translation.rows["batch.size"] = (batch.size, f"{each} samples for each rank")
        if saved_size is not None and saved_size != batch.size:
            log.info(
                "batch.size stays %d, as in the saved run. Override it to make it %d.",
                *(saved_size, batch.size),
            )
            batch.size = saved_size
            translation.samples_per_rank = None
    if translation.passes is not None:
        batch.micro = -(-batch.size // (data_ranks * translation.passes))
        translation.rows["batch.micro"] = (batch.micro, "gradient_accumulation_steps")


def shown(value: Any) -> str:
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )
