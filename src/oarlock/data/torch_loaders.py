"""Takes a PyTorch `DataLoader` apart, into the dataset and the settings that stand for the rest."""

from typing import Any, NamedTuple

from torch.utils import data as torch_data

from oarlock.data.sources import Collate
from oarlock.errors import InputError


class LoaderParts(NamedTuple):
    """What a `DataLoader` is made of.

    Attributes:
        dataset: Its dataset.
        collate: Its collate function, or None for PyTorch's.
        shuffle: Whether each epoch has a random order.
        weights: Each sample's chance of being drawn, if it draws with replacement.
        batch_size: Its batch size over all replicas, or None if that was left at 1.
    """

    dataset: Any
    collate: Collate | None
    shuffle: bool
    weights: Any
    batch_size: int | None


def take_apart(loader: torch_data.DataLoader[Any], key: str) -> LoaderParts:
    """Returns a loader's parts, or raises an `InputError` if one has no exact counterpart."""

    def refusal(problem: str, advice: str) -> InputError:
        return InputError(f"{key}: the DataLoader {problem}, which a run cannot follow. {advice}")

    if type(loader).__iter__ is not torch_data.DataLoader.__iter__:
        raise refusal("has an __iter__ of its own", "Give its dataset, and set data.collate.")
    if loader.worker_init_fn is not None and loader.num_workers:
        advice = "Oarlock seeds each sample itself. Open any files in the dataset."
        raise refusal("has a worker_init_fn", advice)
    batches = loader.batch_sampler
    if batches is None:
        raise refusal("has batch_size=None", "Give a dataset of single samples.")
    if type(batches) is not torch_data.BatchSampler:
        advice = "Samples are regrouped by length anyway, and batch.tokens sets a budget."
        raise refusal(f"has a {type(batches).__name__} for its batches", advice)

    dataset: Any = loader.dataset
    sampler: Any = batches.sampler
    kind = type(sampler)
    shuffle = kind is not torch_data.SequentialSampler
    weights = None
    if isinstance(dataset, torch_data.IterableDataset):
        shuffle = False
    elif kind is torch_data.DistributedSampler:
        shuffle = sampler.shuffle
    elif kind is torch_data.SubsetRandomSampler:
        dataset = torch_data.Subset(dataset, [int(index) for index in sampler.indices])
    elif kind is torch_data.WeightedRandomSampler and sampler.replacement:
        weights = sampler.weights
    elif kind is torch_data.RandomSampler and sampler.replacement:
        weights = [1.0] * len(dataset)
    elif kind not in (torch_data.RandomSampler, torch_data.SequentialSampler):
        how = " without replacement" if kind is torch_data.WeightedRandomSampler else ""
        advice = "Use data.shuffle, data.weights, oarlock.Mixture or a Subset in its place."
        raise refusal(f"has a {kind.__name__}{how}", advice)
    is_whole = kind is torch_data.DistributedSampler or isinstance(
        dataset, torch_data.IterableDataset
    )
    if not is_whole and len(sampler) != len(dataset):
        advice = "Leave num_samples at the dataset's length, and give the run's length as steps."
        raise refusal(f"draws {len(sampler):,} of {len(dataset):,} samples in an epoch", advice)

    collate = None if loader.collate_fn is torch_data.default_collate else loader.collate_fn
    size = batches.batch_size * getattr(sampler, "num_replicas", 1)
    return LoaderParts(dataset, collate, shuffle, weights, size if batches.batch_size > 1 else None)
