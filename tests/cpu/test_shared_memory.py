"""Collectives through shared memory, against gloo's and against plain arithmetic."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional
from support.matrix import SUBJECTS
from support.models import regression_settings
from support.processes import on_ranks

import oarlock
from oarlock import compat
from oarlock.cpu import shared_memory
from oarlock.cpu.collective_routing import route_through_shared_memory
from oarlock.distributed.objects import all_gather_object
from oarlock.distributed.process_groups import init_distributed
from oarlock.errors import OarlockError

SLOT = shared_memory.SLOT_BYTES // 8


def joined(timeout=60):
    init_distributed(torch.device("cpu"), timedelta(seconds=60))
    return route_through_shared_memory(all_gather_object, timeout, spins=False)


def values(rank, *shape, dtype=torch.float64):
    """Whole numbers, whose sums are exact in any order."""
    return torch.randint(20, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def every_collective(length, dtype):
    rank = dist.get_rank()
    size = dist.get_world_size()
    name = dist.group.WORLD.group_name
    mine = values(rank, size, length, dtype=dtype)
    found = {}
    for how in ("SUM", "MAX", "MIN"):
        dist.all_reduce(found.setdefault(how, mine.clone()), getattr(dist.ReduceOp, how))
    dist.all_gather(parts := [torch.empty_like(mine) for _ in range(size)], mine)
    dist.all_gather_into_tensor(whole := mine.new_empty(size * size, length), mine)
    dist.reduce_scatter_tensor(part := mine.new_empty(1, length), mine)
    found |= {"list": torch.stack(parts), "whole": whole, "part": part}
    found["summed"] = compat.all_reduce(mine, name)
    found["gathered"] = compat.all_gather(mine, size, name)
    found["scattered"] = compat.reduce_scatter(mine, size, name)
    sent, received = ([(a * rank + b * n) % 4 for n in range(size)] for a, b in ((1, 2), (2, 1)))
    rows = values(rank, sum(sent), length, dtype=dtype)
    found["exchanged"] = compat.all_to_all(rows, sent, received, name)
    return found | {"untouched": mine}


def compare_with_gloo():
    cases = [(n, torch.float64) for n in (1, 5, SLOT // 3 + 1, SLOT + 7)]
    cases += [(3, dtype) for dtype in (torch.bfloat16, torch.int64, torch.uint8)]
    with joined() as router:
        group = dist.group.WORLD
        assert router.communicator_for(group)
        before = group._get_sequence_number_for_group()
        shared = [every_collective(*case) for case in cases]
        assert group._get_sequence_number_for_group() == before, "gloo took some."
    torch.testing.assert_close(shared, [every_collective(*c) for c in cases], rtol=0, atol=0)
    assert group._get_sequence_number_for_group() > before


@pytest.mark.parametrize("ranks", [2, 3, pytest.param(5, marks=pytest.mark.long)])
def test_every_collective_gives_what_gloo_does(ranks):
    on_ranks(ranks, compare_with_gloo)


def odd_calls():
    with joined():
        rank = dist.get_rank()
        mine = values(rank, 3, 4)
        strided = mine.T.contiguous().T if rank else mine.clone()
        dist.all_reduce(strided)
        dist.all_reduce(torch.empty(0))
        dist.all_reduce(product := mine.clone(), dist.ReduceOp.PRODUCT)
        dist.all_reduce(later := mine.clone(), async_op=True).wait()
        thread = threading.Thread(target=dist.all_reduce, args=(aside := mine.clone(),))
        thread.start()
        thread.join()
        with torch.inference_mode():
            dist.all_reduce(values(rank, 7))
            inferred = values(rank, 7)
        dist.all_reduce(inferred)
        dist.all_reduce(again := values(rank, 7))
        dist.all_reduce(again.clone())
        dist.all_gather_object(words := [None, None], "é" * rank)
    return [t.tolist() for t in (strided, later, aside, product, inferred, again)], words


def test_strides_threads_and_other_reductions():
    a = values(0, 3, 4)
    b = values(1, 3, 4)
    short = values(0, 7) + values(1, 7)
    expected = [t.tolist() for t in (a + b, a + b, a + b, a * b, short, short)], ["", "é"]
    assert on_ranks(2, odd_calls) == [expected] * 2


def after_a_graph_break():
    @torch.compile(backend="eager")
    def total(x):
        return torch.distributed.nn.functional.all_reduce(x + 1)

    with joined():
        return [total(torch.ones(length)).sum().item() for length in (3, 5, 7)]


def test_the_compiler_does_not_trace_into_it():
    assert on_ranks(2, after_a_graph_break) == [[12, 20, 28]] * 2


def long_and_short_bytes():
    with joined() as router:
        mine = router.communicator_for(dist.group.WORLD)
        near_a_slot = range(shared_memory.SLOT_BYTES - 30, shared_memory.SLOT_BYTES)
        for pair in [
            (0, 2 * shared_memory.SLOT_BYTES + 5),
            *((length, 3) for length in near_a_slot),
        ]:
            texts = [(b"ab" * length)[:length] for length in pair]
            assert shared_memory.all_gather_bytes(mine, texts[dist.get_rank()]) == texts


def test_bytes_of_any_length():
    on_ranks(2, long_and_short_bytes)


def mismatched():
    with joined(), pytest.raises(OarlockError, match="in different collectives"):
        dist.all_reduce(torch.zeros(2 + dist.get_rank()))


def test_ranks_that_disagree_are_told_so():
    on_ranks(2, mismatched)


def left_alone(how):
    with joined(timeout=60 if how == "leaves" else 0.3) as router:
        router.communicator_for(dist.group.WORLD)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError) as raised:
                dist.all_reduce(torch.zeros(1))
            dist.barrier()
            return str(raised.value)
        if how == "stays":
            dist.barrier()
    if how == "leaves":
        dist.barrier()


@pytest.mark.parametrize(
    ("how", "message"), [("leaves", "Rank 1 has left"), ("stays", "timed out")]
)
def test_nobody_waits_for_ever(how, message):
    assert message in on_ranks(2, left_alone, how)[0]


def signalled():
    with joined() as router:
        router.communicator_for(dist.group.WORLD)
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.05 * (dist.get_rank() == 0))
        time.sleep(0.3 * dist.get_rank())
        dist.all_reduce(total := torch.ones(1))
    return total.item()


def test_a_handled_signal_does_not_end_a_wait():
    assert on_ranks(2, signalled) == [2, 2]


def apart():
    if os.environ["RANK"] == "1":
        shared_memory._host_identity = lambda: ("another host",)
    with joined() as router:
        dist.all_reduce(total := torch.ones(1))
        return router.communicator_for(dist.group.WORLD), total.item()


def test_ranks_on_other_hosts_keep_gloo():
    assert on_ranks(3, apart) == [(None, 3)] * 3


def one_leaves_while_another_is_late():
    with joined() as router:
        mine = router.communicator_for(dist.group.WORLD)
        if dist.get_rank() == 2:  # It is held up between posting to rank 0 and to rank 1.
            post = mine._libc_with_gil.sem_post
            pauses = [0, 1]
            mine._libc_with_gil.sem_post = lambda bell: time.sleep(pauses.pop(0)) or post(bell)
        dist.all_reduce(total := torch.ones(1))
    return total.item()


def test_a_rank_may_leave_once_it_has_its_result():
    assert on_ranks(3, one_leaves_while_another_is_late) == [3] * 3


def two_runs_at_once(folder):
    first, second = (
        oarlock.train(None, "precision=bf16", out=f"{folder}/{name}", **regression_settings())
        for name in "ab"
    )
    return [(a.loss, b.loss) for a, b in zip(first, second, strict=True)]


@pytest.mark.long
def test_two_runs_can_take_turns_in_one_process(tmp_path):
    ours, theirs = on_ranks(2, two_runs_at_once, tmp_path)
    assert ours == theirs
    assert len(ours) > 1
    assert all(a == b for a, b in ours)


def gloo_calls_in_later_steps(folder, *overrides):
    subject = SUBJECTS["lm-moe"]
    counts = []
    overrides = "steps=4", "log.every=1", "checkpoint.minutes=null", *overrides
    for _ in oarlock.train(None, *overrides, out=folder, **subject.settings()):
        groups = dist.distributed_c10d._world.pg_map
        counts.append(sum(group._get_sequence_number_for_group() for group in groups))
    return counts[-1] - counts[1]


@pytest.mark.parametrize(
    "layout", ["mesh.replicate=2", "mesh.shard=2 mesh.expert=2", "mesh.tensor=2", "mesh.context=2"]
)
def test_a_logged_step_leaves_nothing_to_gloo(layout, tmp_path):
    assert on_ranks(2, gloo_calls_in_later_steps, tmp_path, *layout.split()) == [0, 0]


def test_it_can_be_switched_off(tmp_path):
    assert all(on_ranks(2, gloo_calls_in_later_steps, tmp_path, "runtime.cpu.shared_memory=false"))
