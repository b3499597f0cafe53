"""Weighted draws, `DataLoader`s, shuffled streams, and streams that save their position."""

import collections
import itertools

import datasets
import pytest
import torch
from support.marks import long
from support.processes import on_ranks
from torch import nn
from torch.utils import data as torch_data

import oarlock

READS = collections.Counter()


class Noting:
    def __init__(self):
        self.seen = {}

    def __call__(self, output, batch, context):
        if torch.is_grad_enabled():
            ids = batch["id"].tolist()
            self.seen.update(zip(context.positions.tolist(), ids, strict=True))
        return output.square().mean()


class Reader(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, id):
        return super().forward(id[:, None].float() / 1000)


def train_here(data, steps, out, overrides, last_step, settings):
    task = Noting()
    READS.clear()
    given = {"model": Reader, "task": task, "batch": {"size": 8}, "steps": steps, **settings}
    for step in oarlock.train(None, "log.origin=false", *overrides, data=data, out=out, **given):
        if step.number == last_step:
            break
    return task.seen, dict(READS)


_folders = map("run-{}".format, itertools.count())


def train(data, *overrides, steps=6, ranks=1, out=None, last_step=None, **settings):
    """Returns the id at each position that was trained on, and each rank's counts of reads."""
    arguments = (data, steps, out or next(_folders), overrides, last_step, settings)
    results = on_ranks(ranks, train_here, *arguments) if ranks > 1 else [train_here(*arguments)]
    seen = {position: id for own, _ in results for position, id in own.items()}
    return [seen[position] for position in sorted(seen)], [reads for _, reads in results]


def numbered(count=24):
    return [{"id": number} for number in range(count)]


def inverse_ids(dataset):
    return [1 / (1 + sample["id"]) for sample in dataset]


def test_samples_are_drawn_in_proportion_to_their_weights():
    ids, _ = train({"train": numbered(4), "weights": [1, 0, 3, 4]}, "batch.size=1000", steps=8)
    shares = torch.tensor(ids).bincount() / len(ids)
    assert shares[1] == 0
    torch.testing.assert_close(shares, torch.tensor([1, 0, 3, 4]) / 8, atol=0.02, rtol=0)


@pytest.mark.long
def test_every_form_of_weights_gives_the_same_draws_on_any_layout_and_after_a_resume():
    samples = numbered(2000)
    weights = inverse_ids(samples)
    expected, _ = train({"train": samples, "weights": weights})
    for form in (torch.tensor(weights, dtype=torch.float64), tuple(weights), inverse_ids):
        assert train({"train": samples, "weights": form})[0] == expected
    data = {"train": samples, "weights": inverse_ids}
    first, _ = train(data, out="run", last_step=2)
    assert first + train(data, ranks=2, out="run")[0][-32:] == expected
    assert train(data, "seed=1")[0] != expected


def doubled(samples):
    return {"id": torch.tensor([2 * sample["id"] for sample in samples])}


def loader(**arguments):
    return torch_data.DataLoader(numbered(), **arguments)


def test_a_data_loader_gives_what_its_parts_would():
    def ids(**data):
        return train(data)[0]

    samples = numbered()
    weights = inverse_ids(samples)
    weighted = torch_data.WeightedRandomSampler(weights, 24)
    distributed = torch_data.DistributedSampler(samples, num_replicas=2, rank=1)
    subset = torch_data.SubsetRandomSampler([3, 5, 7])
    assert ids(train=loader(batch_size=8, collate_fn=doubled)) == list(range(0, 48, 2)) * 2
    assert ids(train=lambda: loader(shuffle=True)) == ids(train=samples)
    assert ids(train=loader(batch_size=4, sampler=distributed)) == ids(train=samples)
    assert ids(train=loader(sampler=weighted)) == ids(train=samples, weights=weights)
    assert collections.Counter(ids(train=loader(sampler=subset))) == {3: 16, 5: 16, 7: 16}

    data = {"train": loader(batch_size=6), "validation": loader(batch_size=5, shuffle=True)}
    run = oarlock.train(model=Reader, task=Noting, data=data, epochs=1, out="sized")
    assert run.finish()["validation"] | {"loss": 0} == {
        "step": 4,
        "split": "validation",
        "loss": 0,
        "samples": 24,
    }


class Sharded:
    """A stream with the interface of the `datasets` library, which counts what is read of it."""

    def __init__(self, shards=((0, 12), (12, 24), (24, 36), (36, 48))):
        self.shards = shards
        self.num_shards = len(shards)

    def shard(self, num_shards, index):
        return type(self)(self.shards[index::num_shards])

    def __iter__(self):
        for start, stop in self.shards:
            for id in range(start, stop):
                READS[id // 1000] += 1
                yield {"id": id}


def unsharded():
    return (sample for sample in numbered(48) for _ in [READS.update([0])])


class Unsharded:
    def __iter__(self):
        return unsharded()


def library_stream():
    return datasets.Dataset.from_list(numbered(48)).to_iterable_dataset(num_shards=4)


@pytest.mark.parametrize("stream", [Sharded, long(Unsharded), long(library_stream)])
def test_a_shuffled_stream_has_each_sample_once_an_epoch_in_one_order_on_all_layouts(stream):
    data = {"train": stream, "shuffle_buffer": 20}
    ids, _ = train(data, steps=12)
    assert sorted(ids[:48]) == sorted(ids[48:]) == list(range(48))
    assert list(range(48)) != ids[:48] != ids[48:]
    first, _ = train(data, "data.workers=1", steps=12, out="run", last_step=3)
    second, _ = train(data, "batch.micro=3", steps=12, out="run", ranks=2, last_step=8)
    third, _ = train(data, steps=12, out="run")
    assert first + second[-40:] + third == ids


def test_an_iterator_can_be_shuffled():
    ids, _ = train({"train": unsharded, "shuffle_buffer": 20}, "batch.micro=4")
    assert ids == train({"train": Unsharded, "shuffle_buffer": 20})[0]


def test_uneven_shards_lose_no_sample():
    shards = ((0, 1), (1, 1), (1, 20), (20, 27), (27, 30))
    ids, _ = train({"train": Sharded(shards), "shuffle_buffer": 7}, "batch.size=3", steps=400)
    counts = collections.Counter(ids)
    assert sorted(counts) == list(range(30))
    assert max(counts.values()) < 1.6 * min(counts.values())


def test_each_rank_reads_only_its_own_shards_and_a_resume_only_the_open_ones():
    shards = [(1000 * n, 1000 * n + 100) for n in range(16)]
    data = {"train": Sharded(shards), "shuffle_buffer": 16}
    ids, reads = train(data, steps=200, ranks=2, out="run", last_step=150)
    for own in reads:
        assert len(ids) / 2 <= sum(own.values()) < len(ids) / 2 + 150
    rest, (reads,) = train(data, steps=200, out="run")
    assert sum(reads.values()) < len(rest) + 8 * 50 + 50
    assert len(set(ids + rest)) == 1600


class Positioned:
    """A stream that saves its position, and would begin every later epoch there too."""

    def __init__(self, slip=0, first=0):
        self.start = 0
        self.position = 0
        self.slip = slip
        self.first = first

    def __iter__(self):
        for self.position in range(self.start + 1, 401):  # noqa: B020
            READS[0] += 1
            yield {"id": self.first + self.position}

    def state_dict(self):
        return {"position": self.position - self.slip}

    def load_state_dict(self, state):
        self.start = state["position"]


@pytest.mark.parametrize("shuffle", [{}, {"shuffle_buffer": 10}])
@pytest.mark.parametrize("slip", [0, 1])
def test_a_saved_position_spares_reading_again_if_it_proves_right(shuffle, slip):
    data = {"train": lambda: Positioned(slip), **shuffle}
    expected, _ = train(data, steps=60)
    first, _ = train(data, steps=60, out="run", last_step=40)
    second, (reads,) = train(data, steps=60, out="run", last_step=42)
    assert (reads[0] < 120) == (slip == 0)
    assert first + second + train(data, steps=60, out="run")[0] == expected


def buffered_stream():
    return library_stream().shuffle(seed=1, buffer_size=9)


@pytest.mark.long
@pytest.mark.parametrize("stream", [library_stream, buffered_stream])
def test_a_stream_of_the_datasets_library_resumes_exactly(stream):
    expected, _ = train({"train": stream}, steps=14)
    first, _ = train({"train": stream}, steps=14, out="run", last_step=3)
    assert first + train({"train": stream}, steps=14, out="run", ranks=2)[0][-88:] == expected


@pytest.mark.parametrize("shuffle", [{}, {"shuffle_buffer": 10}])
def test_a_resume_refuses_a_stream_that_has_changed_at_its_position(shuffle):
    train({"train": Positioned(), **shuffle}, out="run", last_step=3)
    with pytest.raises(oarlock.InputError, match="the stream gives other samples"):
        train({"train": Positioned(first=5), **shuffle}, out="run")


class Reversed(torch_data.SequentialSampler):
    pass


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": numbered(), "weights": [1, 2]}, "24 samples, and each needs one weight"),
        ({"train": numbered(2), "weights": [1, -2]}, "that of sample 1 is -2"),
        ({"train": numbered(2), "weights": [0, 0]}, "all of them are 0"),
        ({"train": numbered(2), "weights": ["a", 0]}, "should be numbers"),
        ({"train": numbered(2), "weights": [1, 1], "shuffle": False}, "shuffle=false rules out"),
        ({"train": Unsharded, "weights": [1]}, "needs a dataset with __len__"),
        ({"train": numbered(), "shuffle_buffer": 4}, "is for streams"),
        ({"train": loader(batch_size=4)}, "batch.size is 8, but the DataLoader has batches of 4"),
        ({"train": loader(sampler=Reversed(range(24)))}, "has a Reversed, which a run cannot"),
        ({"train": loader(batch_sampler=[[0, 1]])}, "has a list for its batches"),
        ({"train": loader(collate_fn=doubled), "collate": lambda rows: rows}, "another collate"),
        (
            {"train": loader(sampler=torch_data.WeightedRandomSampler([1] * 24, 24, False))},
            "without replacement",
        ),
    ],
)
def test_mistakes_are_named(data, message):
    with pytest.raises(oarlock.InputError, match=message):
        train(data)
