"""Direct preference optimisation (DPO), plus next-token prediction on the chosen answers.

It shows a frozen reference model, which `run.yaml` declares as a companion, and a loss of two terms
that are averaged over different counts.
"""

import torch
import torch.nn.functional as F
from torch import nn

import oarlock

DIGITS = 10
LENGTH = 12


class Pairs:
    """Pairs of answers to a digit. The chosen answer counts up from it, and the rejected one down.

    `tokens` has the chosen answer and then the rejected one. `scored` masks out their padding.
    """

    def __init__(self, size):
        self.starts = torch.randint(DIGITS, (size,))
        self.lengths = torch.randint(1, LENGTH, (size,))

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, index):
        positions = torch.arange(LENGTH)
        tokens = (self.starts[index] + torch.stack([positions, -positions])) % DIGITS
        return {"tokens": tokens, "scored": positions[1:] <= self.lengths[index]}


class Policy(nn.Module):
    """The model: a recurrent language model over digits."""

    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Embedding(DIGITS, width)
        self.head = nn.Linear(width, DIGITS)
        self.recur = nn.GRU(width, width, batch_first=True)

    def forward(self, tokens):
        """Returns the log-probability of each token but the first, as `[pairs, 2, length - 1]`."""
        states, _ = self.recur(self.embed(tokens[..., :-1]).flatten(0, 1))
        logits = self.head(states).unflatten(0, (-1, 2))
        return logits.log_softmax(-1).gather(-1, tokens[..., 1:, None]).squeeze(-1)


class Prefer:
    """The task: the DPO loss of each pair, plus a weighted loss for each chosen token."""

    def __init__(self, beta=0.1, token_weight=0.5):
        self.beta = beta
        self.token_weight = token_weight

    def counts(self, batch):
        """Returns each loss term's count. Oarlock divides the term by its count over all ranks."""
        return {"pairs": len(batch["tokens"]), "tokens": batch["scored"].sum()}

    def __call__(self, output, batch, context):
        reference = context.companions["reference"](batch["tokens"])
        log_ratios = ((output - reference) * batch["scored"][:, None]).sum(-1)
        chosen, rejected = log_ratios.unbind(1)
        terms = {
            "pairs": -F.logsigmoid(self.beta * (chosen - rejected)).sum(),
            "tokens": -self.token_weight * (output[:, 0] * batch["scored"]).sum(),
        }
        return {"loss": terms, "accuracy": oarlock.Mean((chosen > rejected).sum(), len(chosen))}
