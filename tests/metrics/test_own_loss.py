"""Models that return their own loss."""

from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from support.models import Sequences, Transformer, transformer_settings
from support.traces import assert_same, batches_in_order, reference_loop, traced

import oarlock

CausalLMOutput = namedtuple("CausalLMOutput", "loss logits")
SCORED = [1, 7, 0, 12, 0, 0, 3, 2, 9, 1, 1, 5]


class Scoring(Transformer):
    def __init__(self, form: str):
        super().__init__()
        self.form = form

    def forward(self, tokens, labels):
        logits = super().forward(tokens)
        if self.form == "causal":
            logits = logits[:, :-1]
            labels = labels[:, 1:]
        losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        loss = losses.sum() / (labels >= 0).sum()
        forms = {"causal": CausalLMOutput(loss, logits), "dict": {"loss": loss, "logits": logits}}
        return (forms | {"bare": 2 * loss, "by samples": losses.mean(), "none": logits})[self.form]


def scoring(form, **task):
    data = {"data.train": Sequences(12, scored=SCORED), "batch.micro": 1}
    model = {"type": Scoring, "form": form}
    return transformer_settings(model=model, task={"type": "own_loss", **task}, **data)


@pytest.mark.parametrize(
    ("form", "labels"),
    [("causal", "labels"), ("dict", "labels"), ("bare", "labels"), ("by samples", None)],
)
def test_the_loss_is_that_of_the_whole_batch_even_where_a_pass_scores_nothing(form, labels):
    def loss(model, batch):
        output = model(**batch)
        return output if torch.is_tensor(output) else output["loss" if form == "dict" else 0]

    batches = batches_in_order(Sequences(12, scored=SCORED), 12)
    expected = reference_loop(lambda: Scoring(form), batches, loss)
    assert_same(traced(scoring(form, labels=labels)), expected)


@pytest.mark.parametrize(
    ("form", "task", "message"),
    [("none", {}, "found no loss"), ("dict", {"labels": "label"}, "Did you mean 'labels'")],
)
def test_mistakes_are_named(form, task, message):
    with pytest.raises(oarlock.InputError, match=message):
        traced(scoring(form, **task))
