"""A model with embedding tables, its data, and its loss with dense embeddings."""

import torch
import torch.nn.functional as F
from torch import nn

import oarlock
from support.models import regression_settings


class Clicks:
    """Ids repeat within a batch, some rows are seldom used, and some bags are empty."""

    def __init__(self, size=40):
        generator = torch.Generator().manual_seed(0)
        self.users = torch.randint(49, (size, 1), generator=generator).sqrt().long()
        self.bags = torch.randint(-3, 2, (size, 3), generator=generator)
        self.targets = torch.randn(size, 2, generator=generator)

    def __len__(self):
        return len(self.users)

    def __getitem__(self, index):
        return torch.cat([self.users[index], self.bags[index]]), self.targets[index]


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = oarlock.nn.Table(7, 4)
        self.items = oarlock.nn.Table(2, 4, pooling="mean")

    def forward(self, ids):
        return self.users(ids[:, 0]).mul_(2) + self.users(ids[:, 0] // 2) * self.items(ids[:, 1:])


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.lookups = Lookups()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
        self.plan = {
            "chain": ["lookups", "layers.*"],
            "columns": ["layers.0"],
            "rows": ["layers.2"],
        }

    def forward(self, ids):
        return self.layers(self.lookups(ids))


def dense_loss(model, batch):
    ids = batch[0]
    users = model.lookups.users.weight
    items = model.lookups.items.weight
    is_real = ids[:, 1:, None] >= 0
    bags = (items[ids[:, 1:].clamp(min=0)] * is_real).sum(1) / is_real.sum(1).clamp(min=1)
    output = model.layers(2 * users[ids[:, 0]] + users[ids[:, 0] // 2] * bags)
    return F.mse_loss(output, batch[1].double())


def settings_with(**changes):
    data = {"data.train": Clicks, "data.validation": Clicks(2)}
    return regression_settings(**{"model": Recommender, **data, **changes})
