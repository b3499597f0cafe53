"""A click-through model in the manner of DLRM, with dense features and bags of ids.

It shows sharded embedding tables, a custom collate function, and a metric from `torchmetrics`.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import BinaryAUROC

import oarlock

DENSE = 4  # The number of dense features.
BAGS = {"tags": 100, "history": 400}  # The sparse features, each with its number of distinct ids.


class Impressions:
    """Random impressions, each with dense features, up to four ids in each bag, and a click or not.

    Every id has a hidden effect on the odds of a click, which the model has to learn.
    """

    def __init__(self, size):
        effects_generator = torch.Generator().manual_seed(0)  # Both splits get the same effects.
        self.dense = torch.randn(size, DENSE)
        self.bags = {}
        odds = self.dense[:, 0].clone()
        for name, rows in BAGS.items():
            effects = torch.randn(rows, generator=effects_generator)
            lengths = torch.randint(5, (size,))
            self.bags[name] = torch.randint(rows, (int(lengths.sum()),)).split(lengths.tolist())
            odds += torch.stack([effects[bag].sum() for bag in self.bags[name]])
        self.clicked = torch.rand(size) < (2 * odds - 2).sigmoid()

    def __len__(self):
        return len(self.clicked)

    def __getitem__(self, index):
        bags = {name: all_bags[index] for name, all_bags in self.bags.items()}
        return self.dense[index], bags, self.clicked[index]


def collate(samples):
    """Makes a batch, in which each feature is flat ids and offsets, as `nn.EmbeddingBag` takes."""
    dense, bags, clicked = zip(*samples, strict=True)
    flat_bags = {}
    for name in BAGS:
        ids = [sample_bags[name] for sample_bags in bags]
        lengths = torch.tensor([len(bag) for bag in ids])
        offsets = lengths.cumsum(0) - lengths
        flat_bags[name] = torch.cat(ids), offsets
    return {"dense": torch.stack(dense), "bags": flat_bags, "clicked": torch.stack(clicked)}


class Clicks(nn.Module):
    """The model. It predicts the logit of a click from the dense features and the pooled bags."""

    def __init__(self, width=8):
        super().__init__()
        # A Table replaces nn.EmbeddingBag(rows, width, mode="sum"), and is sharded over the ranks.
        # An nn.EmbeddingBag can load its exported weights.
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
    """The task: a binary cross-entropy loss, and the area under the ROC curve."""

    def __init__(self):
        self.auc = BinaryAUROC()

    def __call__(self, logits, batch):
        self.auc.update(logits.sigmoid(), batch["clicked"])
        loss = F.binary_cross_entropy_with_logits(logits, batch["clicked"].float())
        # Return the metric object itself. Oarlock merges it over ranks and micro-batches.
        return {"loss": loss, "auc": self.auc}

    def predict(self, logits, batch):
        """Returns the columns that `oarlock predict` writes."""
        return {"chance": logits.sigmoid()}
