"""A click-through model in the manner of DLRM, with dense features and bags of ids."""

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import BinaryAUROC

import oarlock

DENSE = 4
BAGS = {"tags": 100, "history": 400}


class Impressions:
    """Each has up to four ids in each bag, and each id a hidden effect on the odds of a click."""

    def __init__(self, size):
        world = torch.Generator().manual_seed(0)  # The same for both splits.
        self.dense = torch.randn(size, DENSE)
        self.bags = {}
        odds = self.dense[:, 0].clone()
        for name, rows in BAGS.items():
            effects = torch.randn(rows, generator=world)
            lengths = torch.randint(5, (size,))
            self.bags[name] = torch.randint(rows, (int(lengths.sum()),)).split(lengths.tolist())
            odds += torch.stack([effects[bag].sum() for bag in self.bags[name]])
        self.clicked = torch.rand(size) < (2 * odds - 2).sigmoid()

    def __len__(self):
        return len(self.clicked)

    def __getitem__(self, index):
        bags = {name: bags[index] for name, bags in self.bags.items()}
        return self.dense[index], bags, self.clicked[index]


def collate(samples):
    """Each feature's bags become flat ids and offsets, as nn.EmbeddingBag takes them."""
    dense, bags, clicked = zip(*samples, strict=True)
    flat = {}
    for name in BAGS:
        lengths = torch.tensor([len(each[name]) for each in bags])
        flat[name] = torch.cat([each[name] for each in bags]), lengths.cumsum(0) - lengths
    return {"dense": torch.stack(dense), "bags": flat, "clicked": torch.stack(clicked)}


class Clicks(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        # In place of nn.EmbeddingBag(rows, width, mode="sum"), which can load the export.
        tables = {name: oarlock.nn.Table(rows, width, "sum") for name, rows in BAGS.items()}
        self.tables = nn.ModuleDict(tables)
        self.bottom = nn.Sequential(nn.Linear(DENSE, width), nn.ReLU())
        self.top = nn.Sequential(
            nn.Linear((1 + len(BAGS)) * width, 32), nn.ReLU(), nn.Linear(32, 1)
        )

    def forward(self, dense, bags):
        pooled = [table(*bags[name]) for name, table in self.tables.items()]
        return self.top(torch.cat([self.bottom(dense), *pooled], 1)).squeeze(1)


class Score:
    def __init__(self):
        self.auc = BinaryAUROC()

    def __call__(self, logits, batch):
        self.auc.update(logits.sigmoid(), batch["clicked"])
        loss = F.binary_cross_entropy_with_logits(logits, batch["clicked"].float())
        return {"loss": loss, "auc": self.auc}  # The object: it is merged over ranks and passes.

    def predict(self, logits, batch):
        return {"chance": logits.sigmoid()}
