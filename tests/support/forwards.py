"""Small models whose own `forward` does what real ones do between their blocks."""

import dataclasses
import functools
import random
import types

import torch
import torch.nn.functional as F
from torch import nn

from support import models
from support.traces import batches_in_order, reference_loop

WIDTH = 6
CLIP = 0.5
COLLECTED = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, notes=None):
        inner = self.linear(x)
        self.penalty = inner.square().mean(1)
        if notes is not None:
            notes.inner[len(notes.inner)] = inner
        return x + inner.tanh()


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(5, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(WIDTH, 2)

    def through(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.through(self.stem(x)))


class Arithmetic(Base):
    """A parameter and a mask outside the blocks, and a head that reads the first layer's weight."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(4))

    def forward(self, inputs):
        mask = (inputs[:, :1] > 0.1) | (torch.arange(WIDTH, device=inputs.device) > 2)
        x = self.stem(inputs)
        for number, block in enumerate(self.blocks):
            x = block(x * mask) * self.gain[number] + x.max(1, keepdim=True).values
        return self.head(x) + F.linear(x, self.stem.weight.T)[:, :2]


class Skips(Base):
    def forward(self, x):
        skips = [self.stem(x)]
        for block in self.blocks[:2]:
            skips.append(block(skips[-1]))
        x = skips.pop()
        for block in self.blocks[2:]:
            x = block(x + skips.pop())
        return self.head(x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


reverse = Reverse.apply


class InPlace(Base):
    """Writes into a tensor of zeros, also through a view, and has a backward of its own."""

    def forward(self, inputs):
        total = torch.zeros(len(inputs), WIDTH, dtype=inputs.dtype, device=inputs.device)
        first_columns = total[:, :2]
        x = self.stem(inputs.mul(2))
        for block in self.blocks:
            x = reverse(block(x))
            total[:, 1:].add_(x[:, 1:])
            x = x + first_columns.sum(1, keepdim=True) / 4
        return self.head(total)


def collect(_module, _inputs, output):
    COLLECTED.append(output)


class SideChannels(Base):
    """Results leave the blocks in an attribute, a cache and a hook's list. The root has hooks."""

    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.linear.register_forward_hook(collect)
        self.register_forward_pre_hook(lambda _, args: args[0] + 1)
        self.register_forward_hook(lambda _, __, output: output / 3)

    def forward(self, x):
        notes = types.SimpleNamespace(inner={})
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, notes)
        hooked = sum(COLLECTED)
        COLLECTED.clear()
        penalty = sum(block.penalty for block in self.blocks)
        return self.head(x + notes.inner[0] * notes.inner[3] + hooked) + penalty[:, None]


@dataclasses.dataclass
class Rows:
    values: torch.Tensor
    order: torch.Tensor


class Selecting(Block):
    def forward(self, x):
        order = self.linear(x)[:, 0].gt(0).nonzero()[:, 0]
        return Rows(super().forward(x[order]), order)


class ByValue(Base):
    """The shape of a block's output, and the number of blocks that run, depend on the weights."""

    def __init__(self):
        super().__init__()
        self.blocks[0] = Selecting()

    def forward(self, x):
        x = self.stem(x)
        rows = self.blocks[0](x)
        x = x.index_add(0, rows.order, rows.values)
        signs = [1.0 if value > 0 else -1.0 for value in x[:, 1].tolist()]
        for block in self.blocks[1:]:
            x = block(x) * x.new_tensor(signs)[:, None]
        return self.head(x)


class LaterBranches(Base):
    """Step 2 uses a result that the first batch leaves unused, and step 3 ends early."""

    def forward(self, x, context):
        start = self.stem(x)
        x = self.blocks[0](start)
        if context.step == 3:
            return x[:, :2]
        for block in self.blocks[1:]:
            x = block(x)
        return self.head(x + start if context.step == 2 else x)


class Twice(Base):
    """The first layer is called again near the end."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(5, WIDTH))
        self.again = self.stem[0]

    def forward(self, x):
        return self.head(self.through(self.stem(x)) * self.again(x.flip(1)))


FOLLOWED = (Arithmetic, Skips, InPlace, SideChannels, ByValue, LaterBranches, Twice)


class Stem(nn.Linear):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.3, self.training)


class Random(Base):
    """Layer drop, noise that two stages use, and dropout in a layer that two stages call."""

    def __init__(self):
        super().__init__()
        self.stem = Stem(5, WIDTH)

    def forward(self, inputs):
        noise = torch.randn_like(inputs)
        noise = noise * inputs.new_tensor([[random.random()] for _ in inputs])
        x = self.stem(inputs + noise)
        for number, block in enumerate(self.blocks):
            draw = random.random() if number % 2 else torch.rand([])
            if not self.training or draw > 0.4:
                x = F.dropout(block(x), 0.2, self.training)
        return self.head(x + self.stem(inputs)) - noise[:, :2]


@dataclasses.dataclass
class Step:
    step: int


def plain(make_model, task=models.squared_error):
    """Returns the trace of a loop that knows nothing of Oarlock."""
    steps = iter(range(1, 4))

    def loss_of(model, batch):
        inputs, targets = (item.double() for item in batch)
        context = {"context": Step(next(steps))} if make_model is LaterBranches else {}
        return task(model(inputs, **context), (inputs, targets))

    return reference_loop(make_model, batches_in_order(models.Points(), 8), loss_of, CLIP)


settings = functools.partial(
    models.regression_settings, clip=CLIP, **{"data.validation": models.Points(5)}
)
