"""Opens a run's data without its model, in this one process.

It serves the commands that only read data, such as `oarlock samples` and `oarlock prepare`. They
take the settings of any run, and ignore its layout and its remote readers.
"""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from oarlock.data.fingerprint import row_of_batch
from oarlock.data.sampling import Mixture
from oarlock.data.sources import IndexedSource, is_collated
from oarlock.distributed.layout import Layout
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.process_groups import get_world_size
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.building.settings_checks import check_settings
from oarlock.engine.building.task import Task
from oarlock.errors import InputError
from oarlock.settings import Settings, schema


class _SampleOrigin(TypedDict):
    """Where a training sample comes from."""

    position: int
    """How many samples the run has consumed before this one."""
    index: NotRequired[int]
    """Its index in its dataset. A stream has none."""
    source: NotRequired[str]
    """The name of its dataset within a mixture."""


class SampleDescription(_SampleOrigin):
    """A training sample, as `oarlock samples` shows it."""

    text: str


def open_data(settings: Settings) -> Datasets:
    """Checks the settings, and opens their datasets in this process."""
    local_settings = single_process_settings(settings)
    data = Datasets(local_settings, Mesh(local_settings))
    if settings.batch.tokens is not None:  # The task may need its samples in groups.
        task = Task(settings.task, data.facts, torch.device("cpu"), torch.float32)
        data.fit_to_task(task.coupled, task.group_size)
    return data


def single_process_settings(settings: Settings) -> Settings:
    """Checks the settings, and returns a copy for one process that reads the data on its CPU."""
    if get_world_size() > 1:
        raise InputError("This command needs one process. Run it without torchrun.")
    check_settings(settings, Layout.ranks_needed(settings.mesh))
    changes = {
        "mesh": schema.MeshConfig(),
        "runtime": settings.runtime.model_copy(update={"device": "cpu"}),
        "data": settings.data.model_copy(update={"readers": None}),
    }
    return settings.model_copy(update=changes)


def samples_of_step(data: Datasets, step: int) -> Iterator[SampleDescription]:
    """Yields each sample of a step's batch. Its text is from the dataset's `describe`, if any."""
    if step > data.total_steps():
        raise InputError(f"--step is {step}, but the run has {data.total_steps()} steps.")
    source = data.train_loader.source
    dataset = source.dataset
    batch = data.batching.sizes.batch_of(step)
    batch_size = len(batch)
    with source.noting_draws() as draws:
        together = source.fetch(batch)
    for row, position in enumerate(batch):
        positions = range(position, position + 1)
        if not is_collated(together, batch_size):
            sample = together[row]
        elif draws:
            sample = row_of_batch(together, row)
        else:  # A batch of its own has no padding.
            sample = row_of_batch(source.fetch(positions), 0)
        origin = _SampleOrigin(position=position)
        describe = getattr(dataset, "describe", None)
        if isinstance(source, IndexedSource):
            (origin["index"],) = source.order.indices(positions)
        if isinstance(dataset, Mixture):
            number, origin["index"] = dataset.locate(origin["index"])
            origin["source"] = dataset.names[number]
            describe = describe or getattr(dataset.datasets[number], "describe", None)
        describe = describe or _describe_sample
        yield {**origin, "text": str(describe(sample))}


def _describe_sample(sample: Any) -> str:
    """Returns a line for each field of a sample, with a tensor's dtype, shape and first values."""
    if isinstance(sample, Mapping):
        return "\n".join(f"{name}: {_describe_sample(field)}" for name, field in sample.items())
    if isinstance(sample, tuple):
        return "\n".join(map(_describe_sample, sample))
    if isinstance(sample, Tensor) and sample.ndim:
        values = reprlib.repr(sample.flatten()[:7].tolist())
        return f"{str(sample.dtype).removeprefix('torch.')} {list(sample.shape)} {values}"
    return str(sample.item() if isinstance(sample, Tensor) else sample)
