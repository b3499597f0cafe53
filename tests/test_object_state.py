"""A snapshot puts back what a trial has changed in the user's objects."""

import collections
import functools
import itertools
import logging
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

from oarlock.object_graph import reachable_objects
from oarlock.object_state import ObjectSnapshot, preserve_state

CALLS = 0
count = ["This has the name of an attribute, and no function here uses it."]


class Slotted:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 0


class Busy(nn.Module):
    """Changes something of every kind at each call, and returns a value that depends on all."""

    shared = 0

    def __init__(self):
        super().__init__()
        self.register_buffer("replaced", torch.zeros(2))
        self.register_buffer("total", torch.zeros(2))
        self.count = 0
        self.array = np.zeros(2)
        self.queue = collections.deque([0], maxlen=3)
        self.nested = {"seen": set(), "order": [[]]}
        self.slotted = Slotted()
        self.generators = [random.Random(0), np.random.default_rng(0), np.random.RandomState(0)]
        self.generator = torch.Generator()
        enclosed = 0

        def add(amount):
            nonlocal enclosed
            enclosed += amount
            return enclosed

        self.add = functools.partial(add, 1)

    def forward(self):
        global CALLS
        CALLS += 1
        Busy.shared += 1
        Busy.added = getattr(Busy, "added", 0) + 1
        self.late = getattr(self, "late", 0) + 1
        self.replaced = self.replaced + 1
        self.total += 1
        self.count += 1
        self.array += 1
        self.queue.append(self.queue[-1] + 1)
        self.nested["seen"].add(self.count)
        self.nested["order"][0].append(self.count)
        self.slotted.value += 1
        draws = [generator.random() for generator in self.generators]
        draws.append(torch.rand((), generator=self.generator))
        numbers = CALLS, Busy.shared, Busy.added, self.late, self.slotted.value, self.add()
        return repr(
            (numbers, draws, self.replaced, self.total, self.array, self.queue, self.nested)
        )


def test_a_trial_can_be_undone_many_times():
    module = Busy()
    total = module.total
    snapshot = ObjectSnapshot([module])
    first = module()
    for _ in range(2):
        assert module() != first
        snapshot.restore()
        assert module() == first
    assert module.total is total
    assert snapshot.is_complete


def test_state_is_restored_after_an_error():
    module = Busy()
    with pytest.raises(KeyError), preserve_state(module):
        module()
        raise KeyError
    assert module.count == 0


def test_only_what_the_code_uses_is_reached():
    module = Busy()
    module.log = logging.getLogger("any")
    found = set(map(id, reachable_objects([module])))
    assert id(module.nested["order"][0]) in found
    assert id(count) not in found
    assert id(module.log.handlers) not in found


@pytest.mark.parametrize(
    "make", [itertools.count, threading.Lock, lambda: np.zeros(1 << 22), lambda: [[]] * 5000]
)
def test_a_snapshot_says_when_it_cannot_cover_something(make):
    module = Busy()
    module.other = make()
    assert not ObjectSnapshot([module]).is_complete
