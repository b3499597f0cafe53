"""Builds the user's datasets from the settings, and wraps each in the right kind of source."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, Subset

from oarlock.data.shuffled_streams import ShuffledStreamSource
from oarlock.data.sources import Collate, DataSource, IndexedSource
from oarlock.data.streams import StreamSource
from oarlock.data.torch_loaders import LoaderParts, take_apart
from oarlock.errors import InputError
from oarlock.random.seeds import derive_key, seed_generators
from oarlock.settings import Settings, TypeBlock
from oarlock.settings.blocks import Signature

Context = AbstractContextManager[object] | None

# Under a budget of tokens, a shuffled stream is sorted by lane in runs of up to this many samples.
_MAX_PERIOD_OF_BUDGET = 64


def key_of_split(split: str) -> str:
    """Returns the key of a split's dataset, such as `data.validation.news`."""
    return "data." + split.replace("/", ".")


def open_sources(
    settings: Settings, stream_context: Context
) -> tuple[Mapping[str, Any], dict[str, DataSource]]:
    """Builds the datasets, and returns the facts and the source of each split."""
    config = settings.data
    seed = settings.seed
    train = _build(config.train, seed, {}, config.shuffle)
    facts = _read_facts(train.dataset)
    collate = config.collate.build_function(1, facts) if config.collate else None
    sources = {"train": _open_training(train, settings, collate, facts, stream_context)}
    for split, block in config.validation_sets.items():
        key = key_of_split(split)
        parts = _build(block, seed, facts, False)
        if isinstance(parts.dataset, Iterator):
            raise InputError(f"{key}: it can be iterated only once. Give an iterable.")
        if parts.weights is not None:
            raise InputError(f"{key}: its DataLoader draws at random, but each sample counts once.")
        own_collate = _only_collate(parts, collate, key)
        if own_collate is None and not isinstance(block.target(), DataLoader):
            own_collate = train.collate
        sources[split] = open_source(parts.dataset, key, seed, own_collate, False, stream_context)
    return facts, sources


def _build(block: TypeBlock, seed: int, facts: Mapping[str, Any], shuffle: bool) -> LoaderParts:
    # The seed is the same on every rank, so a dataset that is generated at random is the same too.
    seed_generators(derive_key(seed, block.key, "build") >> 1)
    built = block.build(facts=facts)
    if isinstance(built, DataLoader):
        return take_apart(built, block.key)
    return LoaderParts(built, None, shuffle, None, None)


def _only_collate(parts: LoaderParts, collate: Collate | None, key: str) -> Collate | None:
    if None not in (parts.collate, collate) and parts.collate != collate:
        raise InputError(f"{key}: its DataLoader has another collate_fn than data.collate.")
    return collate or parts.collate


def _open_training(
    parts: LoaderParts,
    settings: Settings,
    collate: Collate | None,
    facts: Mapping[str, Any],
    context: Context,
) -> DataSource:
    config = settings.data
    batch = settings.batch
    key = "data.train"
    dataset = parts.dataset
    collate = _only_collate(parts, collate, key)
    if parts.batch_size not in (None, batch.size) and batch.tokens is None:
        raise InputError(
            f"batch.size is {batch.size}, but the DataLoader has batches of {parts.batch_size}. "
            "batch.size counts the samples of a step over all ranks, and batch.micro those of a "
            "pass. Make the two equal, or leave batch_size out of the DataLoader."
        )
    if not config.shuffle and (parts.shuffle or parts.weights is not None):
        raise InputError("data.shuffle is false, but the DataLoader of data.train shuffles.")
    if config.weights is not None and parts.weights is not None:
        raise InputError("data.weights: the DataLoader of data.train has weights too. Keep one.")

    if _is_map_style(dataset):
        if config.shuffle_buffer is not None:
            raise InputError("data.shuffle_buffer is for streams. This dataset is shuffled whole.")
        weights = parts.weights if config.weights is None else config.weights
        if isinstance(weights, TypeBlock):
            weights = _build_weights(weights, dataset, facts)
        return IndexedSource(dataset, key, settings.seed, collate, parts.shuffle, weights)
    if config.weights is not None:
        raise InputError("data.weights needs a dataset with __len__ and __getitem__.")
    if config.shuffle_buffer is not None and isinstance(dataset, Iterable):
        period = min(batch.size, _MAX_PERIOD_OF_BUDGET) if batch.tokens else batch.size
        return ShuffledStreamSource(
            dataset, key, settings.seed, collate, context, config.shuffle_buffer, period
        )
    return open_source(dataset, key, settings.seed, collate, False, context)


def _build_weights(block: TypeBlock, dataset: Any, facts: Mapping[str, Any]) -> Any:
    """Builds `data.weights`. A function or a class with a parameter `dataset` is given that."""
    takes_dataset = block.is_factory() and "dataset" in Signature(block.target()).parameters
    return block.build(facts=facts, **({"dataset": dataset} if takes_dataset else {}))


def _is_map_style(dataset: object) -> bool:
    is_indexable = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return is_indexable and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def open_source(
    dataset: object,
    key: str,
    seed: int,
    collate: Collate | None,
    shuffle: bool,
    stream_context: Context = None,
) -> DataSource:
    """Wraps the user's dataset in an `IndexedSource` if it is map-style, or a `StreamSource`."""
    if _is_map_style(dataset):
        return IndexedSource(dataset, key, seed, collate, shuffle)
    if isinstance(dataset, Iterable):
        return StreamSource(dataset, key, seed, collate, stream_context)
    raise InputError(
        f"{key}: a {type(dataset).__name__} is not a dataset. "
        "It needs __len__ and __getitem__, or __iter__."
    )


def _read_facts(dataset: Any) -> Mapping[str, Any]:
    """Returns the mapping that a dataset's `facts` attribute or method gives, if it has one."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    facts = getattr(dataset, "facts", {})
    if callable(facts):
        facts = facts()
    return facts if isinstance(facts, Mapping) else {}
