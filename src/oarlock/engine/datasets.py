"""Builds the datasets, and this rank's loaders for them."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from torch.utils.data import Subset

from oarlock.data.loader import Loader
from oarlock.data.shares import Shares
from oarlock.data.sources import Source, open_source
from oarlock.errors import InputError
from oarlock.mesh import Mesh
from oarlock.mesh.devices import cores_per_rank
from oarlock.random.seeds import derive, seed_generators
from oarlock.settings import Block, Settings


def _facts_of(dataset: Any) -> Mapping[str, Any]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    facts = getattr(dataset, "facts", {})
    facts = facts() if callable(facts) else facts
    return facts if isinstance(facts, Mapping) else {}


class Datasets:
    def __init__(self, settings: Settings, mesh: Mesh) -> None:
        self._settings, self._mesh = settings, mesh
        self.shares = Shares(settings.batch.size, settings.batch.micro, mesh.layout.data_ranks)
        self.facts: Mapping[str, Any] = {}
        data = settings.data
        with mesh.one_rank_first():
            dataset = self._build(data.train)
            self.facts = _facts_of(dataset)
            collate = data.collate.build_function(1, self.facts) if data.collate else None
            source = open_source(dataset, "data.train", settings.seed, collate, data.shuffle)
            self.train, self.validation = self._loader(source), None
            if data.validation is not None:
                dataset = self._build(data.validation)
                source = open_source(dataset, "data.validation", settings.seed, collate, False)
                self.validation = self._loader(source)

    def _build(self, block: Block) -> Any:
        # Alike on every rank, so that data drawn at random is one dataset.
        seed_generators(derive(self._settings.seed, block.key, "build") >> 1)
        return block.build(facts=self.facts)

    def _loader(self, source: Source) -> Loader:
        data, on_host = self._settings.data, self._mesh.device.type == "cpu"
        workers = data.workers
        if workers is None:
            workers = 0 if on_host else min(4, cores_per_rank() - 1)
        pin_memory = data.pin_memory and not on_host
        return Loader(source, self.shares, self._mesh.data_rank, workers, data.prefetch, pin_memory)

    def steps(self, finished: int = 0, position: int = 0) -> int:
        """The run's length. The steps so far may have had another batch size."""
        if self._settings.steps is not None:
            return self._settings.steps
        if self.train.source.size is None:
            raise InputError("epochs: the training dataset has no __len__. Give steps instead.")
        samples = Fraction(str(self._settings.epochs)) * self.train.source.size
        return finished + math.ceil((samples - position) / self.shares.size)
