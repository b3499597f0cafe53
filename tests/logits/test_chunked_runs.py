"""Unedited models train without whole logits, on every axis."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import ragged
from support.marks import long
from support.processes import on_ranks
from support.traces import assert_same, reference_loop, traced, traced_together
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import oarlock
from oarlock.logits.lazy import LazyLogits

VOCABULARY = 8192
LENGTH = 256


def masked_by_hand(logits, batch):
    labels = batch["labels"][:, 1:]
    losses = F.cross_entropy(logits[:, :-1].mT, labels.clamp(min=0), reduction="none")
    return (losses * (labels >= 0)).sum() / (labels >= 0).sum()


def smoothed(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), label_smoothing=0.1)


def with_a_penalty(logits, batch):
    scored = logits.logsumexp(-1)[batch["labels"] >= 0]
    return ragged.next_token(logits, batch) + 0.1 * scored.square().mean()


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (2, ["mesh.tensor=2", "mesh.context=2", "mesh.pipeline=2", "mesh.shard=2 batch.micro=4"]),
        long(2, ["mesh.tensor=2 plan.sequence_parallel=true", "mesh.shard=2 recompute=true"]),
        long(2, ["mesh.pipeline=2 pipeline.schedule=zbv"]),
        long(4, ["mesh.tensor=2 mesh.context=2", "mesh.tensor=2 mesh.shard=2"]),
    ],
)
def test_gradients_are_those_of_a_plain_loop(ranks, layouts):
    tasks = [ragged.next_token, masked_by_hand, smoothed, with_a_penalty]
    cases = [(task, layout) for task in tasks for layout in layouts]
    runs = [(ragged.settings(task=task), f"{layout} steps=2") for task, layout in cases]
    for (task, layout), found in zip(cases, traced_together(runs, ranks), strict=True):
        print(task.__name__, layout)
        assert_same(found, ragged.plain(task=task, steps=2), 1e-11)


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def texts():
    rows = torch.randint(VOCABULARY, (8, LENGTH), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row.masked_fill(row % 4 == 0, -100)} for row in rows]


def llama_settings():
    data = {"train": texts(), "validation": texts(), "shuffle": False}
    return ragged.settings() | {"model": llama, "task": "own_loss", "data": data, "steps": 1}


class LargestTensor(TorchDispatchMode):
    """Notes the most elements in any real tensor that has the vocabulary as a dimension."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if LazyLogits in types:
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            is_real = type(tensor) is torch.Tensor and not tensor.is_meta
            if is_real and {VOCABULARY, VOCABULARY // 2} & set(tensor.shape):
                self.elements = max(self.elements, tensor.numel())
        return result


def largest_tensor(out, layout):
    overrides = ["runtime.device=cpu", "batch.size=16", "precision=fp32", *layout.split()]
    with LargestTensor() as largest:
        for _ in oarlock.train(None, *overrides, out=out, **llama_settings()):
            pass
    return largest.elements


@pytest.mark.parametrize(
    "layout",
    ["", "mesh.tensor=2", *(long(f"mesh.{axis}=2") for axis in ("shard", "context", "pipeline"))],
)
def test_a_transformers_models_own_loss_holds_one_chunk_of_logits(layout, tmp_path):
    work = functools.partial(largest_tensor, tmp_path, layout)
    largest = max(on_ranks(2, work)) if layout else work()
    assert VOCABULARY * 16 < largest <= 512 * VOCABULARY  # A batch has 4,096 rows.


def test_a_transformers_model_has_a_plain_loops_gradients():
    batches = [torch.utils.data.default_collate(texts()[:2])]
    expected = reference_loop(llama, batches, lambda model, batch: model(**batch).loss)
    assert_same(traced(llama_settings(), "batch.size=2", "data.validation=null"), expected, 1e-5)


def test_logits_that_a_task_keeps_are_those_of_their_step():
    kept = []

    def task(logits, batch):
        assert isinstance(logits, LazyLogits) == (len(kept) < ragged.STEPS)
        kept.append(logits)
        return ragged.next_token(logits, batch)

    traced(ragged.settings(task=task), "runtime.device=cpu")
    ragged.plain(task=task)
    torch.testing.assert_close(kept[: ragged.STEPS], kept[ragged.STEPS :], check_device=False)
