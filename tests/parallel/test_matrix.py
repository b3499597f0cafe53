"""On every layout, the gradients are those of an independent plain loop."""

import functools

import pytest
import torch
from support.matrix import CASES, SUBJECTS, is_in_quick_part
from support.traces import assert_same, plain_loop, traced
from torch.utils.data import default_collate

PRECISIONS = {"fp64": (torch.float64, 1e-12), "fp32": (torch.float32, 1e-5)}


@functools.cache
def reference(name, dtype):
    """The trace, and the loss on the first 5 samples afterwards."""
    subject = SUBJECTS[name]
    trace = plain_loop(subject.model, subject.data(), subject.plain_task, 16, clip=0.5, dtype=dtype)
    model = subject.model().to(dtype)
    batch = default_collate([subject.data()[n] for n in range(5)])
    model.load_state_dict(trace.weights[-1] | trace.buffers)
    inputs = {
        n: v.to(dtype) if v.is_floating_point() else v for n, v in batch.items() if n != "labels"
    }
    loss = subject.plain_task(model(**inputs), batch)["loss"]
    return trace, (loss.total / loss.count).item()


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if is_in_quick_part(case) else pytest.mark.long)
        for case in CASES
    ],
    ids=str,
)
def test_gradients_equal_a_plain_loops(case):
    dtype, tolerance = PRECISIONS[case.precision]
    subject = SUBJECTS[case.subject]
    expected, validation_loss = reference(case.subject, dtype)
    settings = subject.settings(**{"data.validation": subject.data, "evaluate.samples": 5})
    found = traced(settings, *case.overrides, ranks=case.ranks)
    assert_same(found, expected, tolerance)
    assert found.records[-1]["samples"] == 5
    assert found.records[-1]["loss"] == pytest.approx(validation_loss, abs=tolerance)
