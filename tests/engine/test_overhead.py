"""What the loop adds to a small model's step on a CPU, counted in operators."""

import collections
import pickle

import torch
import torch.nn.functional as F
from support.models import regression_settings
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import TensorDataset

import oarlock
from oarlock import compat


class Operators(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is not torch.ops.aten._local_scalar_dense.default:  # That launches nothing.
            self.counts[operator.name()] += 1
        return operator(*args, **(kwargs or {}))


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))


def by_hand(data):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while True:
        inputs, labels = data[torch.tensor(range(16))]
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        yield optimizer.step()


def third_step(steps):
    next(steps), next(steps)
    with Operators() as operators:
        next(steps)
    steps.close()
    return operators.counts


def test_a_step_has_few_more_operators_than_a_bare_fused_loop():
    data = TensorDataset(torch.randn(64, 5), torch.randint(3, (64,)))
    run = oarlock.train(
        model=mlp,
        task=lambda output, batch: F.cross_entropy(output, batch[1]),
        data={"train": data},
        batch={"size": 16},
        steps=9,
        runtime={"device": "cpu"},
    )
    added = third_step(iter(run)) - third_step(by_hand(data))
    # The samples' keys, the loss as a total and back, and the gradients' norm and scale.
    assert added.total() <= 6, added


def test_the_optimizers_shortcuts_keep_its_hooks_and_pickles():
    seen = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: seen.append(optimizer)):
        oarlock.train(**regression_settings(optimizer="adamw", steps=3)).finish()
    assert len(seen) == 3
    copy = pickle.loads(pickle.dumps(seen[0]))
    assert type(copy) is torch.optim.AdamW
    torch.testing.assert_close(copy.state_dict()["state"], seen[0].state_dict()["state"])
