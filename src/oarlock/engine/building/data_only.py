"""A run's data without its model, in this one process, whatever its layout and its readers."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from oarlock.data.sampling import Mixture
from oarlock.data.sources import IndexedSource, is_collated
from oarlock.data.transfer import map_tensors
from oarlock.distributed.layout import Layout
from oarlock.distributed.mesh import Mesh
from oarlock.distributed.process_groups import get_world_size
from oarlock.engine.building.datasets import Datasets
from oarlock.engine.building.settings_checks import check_settings
from oarlock.errors import InputError
from oarlock.settings import Settings


def open_data(settings: Settings) -> Datasets:
    alone = single_process_settings(settings)
    return Datasets(alone, Mesh(alone))


def single_process_settings(settings: Settings) -> Settings:
    if get_world_size() > 1:
        raise InputError("This command needs one process. Run it without torchrun.")
    check_settings(settings, Layout.ranks_needed(settings.mesh))
    on_host = settings.runtime.model_copy(update={"device": "cpu"})
    here = settings.data.model_copy(update={"readers": None})
    return settings.model_copy(
        update={"mesh": type(settings.mesh)(), "runtime": on_host, "data": here}
    )


def samples_of_step(data: Datasets, step: int) -> Iterator[dict[str, Any]]:
    """Each with its position, and as text: by the dataset's `describe` method, if it has one."""
    if step > data.total_steps():
        raise InputError(f"--step is {step}, but the run has {data.total_steps()} steps.")
    source = data.train_loader.source
    size = data.batch_split.size
    seen: list[Any] = []
    source.observe = lambda positions, samples: seen.append(samples)
    for position in range((step - 1) * size, step * size):
        source.read(alone := range(position, position + 1))
        samples = seen.pop()
        sample = map_tensors(lambda x: x[0], samples) if is_collated(samples, 1) else samples[0]
        found: dict[str, Any] = {"position": position}
        dataset = source.dataset
        describe = getattr(dataset, "describe", None)
        if isinstance(source, IndexedSource):
            (found["index"],) = source.order.indices(alone)
        if isinstance(dataset, Mixture):
            number, found["index"] = dataset.locate(found["index"])
            found["source"] = dataset.names[number]
            describe = describe or getattr(dataset.datasets[number], "describe", None)
        yield found | {"text": str((describe or _outline)(sample))}


def _outline(sample: Any) -> str:
    if isinstance(sample, Mapping):
        return "\n".join(f"{name}: {_outline(field)}" for name, field in sample.items())
    if isinstance(sample, tuple):
        return "\n".join(map(_outline, sample))
    if isinstance(sample, Tensor) and sample.ndim:
        values = reprlib.repr(sample.flatten()[:7].tolist())
        return f"{str(sample.dtype).removeprefix('torch.')} {list(sample.shape)} {values}"
    return str(sample.item() if isinstance(sample, Tensor) else sample)
