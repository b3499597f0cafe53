"""Library models with their default configs equal one process, in training mode."""

import functools

import pytest
import torch
from support.files import write
from support.library_models import SUBJECTS, Samples
from support.ordinary import assert_equal_runs
from support.processes import command
from support.traces import assert_same, batches_in_order, reference_loop, traced

# These libraries compute their losses and norms in fp32, whatever the weights are.
TOLERANCE = 1e-5

LAYOUTS = {
    "accumulation": (1, "batch.micro=3"),
    "replicate": (2, ""),
    "shard": (2, "mesh.shard=2"),
    "recompute": (2, "mesh.shard=2 recompute=true"),
    "compile": (2, "mesh.shard=2 recompute=true compile=true"),
}
QUICK = {("bert", "accumulation"), ("wav2vec2 for CTC", "accumulation"), ("dit", "shard")}


@functools.cache
def one_process(name):
    return traced(SUBJECTS[name].settings())


def _cases():
    for name, subject in SUBJECTS.items():
        for layout in LAYOUTS:
            if layout != "accumulation" or not subject.has_batch_norm:
                marks = [] if (name, layout) in QUICK else [pytest.mark.long]
                yield pytest.param(name, layout, marks=marks)


@pytest.mark.parametrize(("name", "layout"), _cases())
def test_a_library_model_equals_one_process(name, layout):
    ranks, overrides = LAYOUTS[layout]
    found = traced(SUBJECTS[name].settings(), *overrides.split(), ranks=ranks)
    assert_equal_runs(found, one_process(name), TOLERANCE)
    assert "Cannot compile" not in found.log


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, "batch.micro=3"), pytest.param(2, "", marks=pytest.mark.long)]
)
def test_the_balancing_loss_is_the_librarys_own_for_the_whole_batch(ranks, layout):
    subject = SUBJECTS["mixtral, own_loss"]

    def make_model():
        model = subject.model()
        model.set_experts_implementation("eager")
        return model

    batches = batches_in_order(Samples(subject.sample), 8)
    expected = reference_loop(
        make_model,
        batches,
        lambda model, batch: model(**batch).loss,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.05),
    )
    found = traced(subject.settings(), "data.shuffle=false", *layout.split(), ranks=ranks)
    assert_same(found, expected, TOLERANCE)


MIXTRAL = """
from support import library_models

subject = library_models.SUBJECTS["mixtral"]


def model():
    return subject.model()


def data():
    return library_models.Samples(subject.sample)
"""


@pytest.mark.long
def test_check_takes_a_stock_mixtral():
    write("mixtral.py", MIXTRAL)
    lines = (
        'model: {type: "mixtral.py:model"}',
        "task: {type: own_loss, labels: labels}",
        'data: {train: {type: "mixtral.py:data"}}',
        "batch: {size: 8}",
        "steps: 3",
    )
    shown = command("check", write("run.yaml", "\n".join(lines)), "mesh.shard=2").stdout
    assert shown.count(" same") == 7
