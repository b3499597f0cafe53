"""A dataset that splits itself by rank gives every sample once, in the order of one process."""

import os
from pathlib import Path

import pytest
import torch.distributed as dist
from support.models import regression_settings
from support.processes import on_ranks
from torch.distributed import get_rank, get_world_size
from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

import oarlock
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.datasets import Datasets
from oarlock.settings import load_settings

COUNT = 12


class ByEnvironment(IterableDataset):
    def __iter__(self):
        assert get_worker_info() is None
        return iter(range(int(os.environ["RANK"]), COUNT, int(os.getenv("WORLD_SIZE"))))


class InConstructor(IterableDataset):
    def __init__(self):
        self.numbers = range(get_rank(), COUNT, get_world_size())

    def __iter__(self):
        return iter(self.numbers)


class WithSampler(IterableDataset):
    def __iter__(self):
        return iter(DistributedSampler(range(COUNT), shuffle=False))


def generator():
    yield from range(dist.get_rank(), COUNT, dist.get_world_size())


def sharded_list():
    return list(range(COUNT))[get_rank() :: get_world_size()]


def downloaded():
    if get_world_size() > 1 and get_rank() == 0:
        with Path("downloads").open("a") as file:
            file.write("once")
    dist.barrier()
    assert Path("downloads").read_text() == "once"
    return list(range(COUNT))


def split_by_node():
    from datasets import Dataset
    from datasets.distributed import split_dataset_by_node

    whole = Dataset.from_dict({"number": list(range(COUNT))}).to_iterable_dataset(2)
    return split_dataset_by_node(whole, get_rank(), get_world_size())


def in_batch(batch):
    return (batch["number"] if isinstance(batch, dict) else batch).tolist()


def numbers(train, *overrides):
    values = regression_settings(data={"train": train, "shuffle": False}, batch={"size": 4})
    settings = load_settings(None, overrides, values)
    datasets = Datasets(settings, Mesh(settings))
    datasets.open_where_needed(needs_batches=True)
    return [
        [n for micro in step for n in in_batch(micro.batch)]
        for step in datasets.train_batches(0, 3)
    ]


def shared_numbers():
    layouts = [("mesh.tensor=2", "data.share=true"), ("mesh.pipeline=2",)]
    return [numbers(kind, *layout) for layout in layouts for kind in (InConstructor, sharded_list)]


@pytest.mark.long
def test_every_sample_comes_once_where_the_first_rank_opens_the_data_alone():
    for found in on_ranks(2, shared_numbers):
        assert found == [[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]] * 4


def read_each(kinds):
    found = [numbers(kind) for kind in kinds]
    found.append(numbers(kinds[0], "data.workers=1"))
    assert os.environ["WORLD_SIZE"] == "2" and get_world_size() == 2

    with pytest.raises(oarlock.InputError, match="other samples on rank 1 than on rank 0"):
        numbers(InConstructor())
    assert numbers(InConstructor, "layout_independent=false")[0] == [[0, 2], [5, 7]][get_rank()]
    return found


@pytest.mark.parametrize(
    "kinds",
    [
        [ByEnvironment, InConstructor, WithSampler, generator, sharded_list, downloaded],
        pytest.param([split_by_node], marks=pytest.mark.long),
    ],
)
def test_every_sample_comes_once(kinds):
    first, second = on_ranks(2, read_each, kinds)
    assert first == [[[0, 1], [4, 5], [8, 9]]] * (len(kinds) + 1)
    assert second == [[[2, 3], [6, 7], [10, 11]]] * (len(kinds) + 1)
