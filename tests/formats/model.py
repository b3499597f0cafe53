"""What the stored runs were trained with. It must stay as it is. `Net` draws no random number."""

import torch
from torch import nn

import oarlock


class Pairs:
    def __init__(self, size: int = 12):
        self.size = size

    @property
    def facts(self):
        from oarlock.text.tokenizers import Characters

        return {"rows": 5, "tokenizer": Characters("abcde")}

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor(index % 5), torch.tensor([index / 8, index % 3 - 1])


class Net(nn.Module):
    def __init__(self, rows, tokenizer):
        super().__init__()
        self.letters = list(tokenizer.decode(range(rows)))
        self.table = oarlock.nn.Table(rows, 2)
        self.first, self.last = nn.Linear(2, 2, bias=False), nn.Linear(2, 2)
        self.register_buffer("gain", torch.tensor(1.5))
        for weight in self.parameters():
            weight.data = (torch.arange(weight.numel()).view(weight.shape) % 3 - 0.75) / 2

    def row_ids(self):
        return {"table.weight": self.letters}

    def forward(self, ids):
        return self.last(self.first(self.table(ids)).tanh()) * self.gain


def frozen_start():
    """With `meta_device` its first layer is drawn, and `only_trainable` then leaves that out."""
    return nn.Sequential(nn.Embedding(5, 2).requires_grad_(False), nn.Linear(2, 2))


class Task:
    """Its state is a weight of the loss, so a wrong one shows."""

    def __init__(self):
        self.state = {"step": 0, "weights": (torch.tensor([1.0, 2.0]), {1: b"kinds"})}

    def __call__(self, output, batch, context):
        if context.mode == "train":
            self.state["step"] = max(self.state["step"], context.step)
        errors = (output - batch[1]).square() * self.state["weights"][0]
        return {"loss": errors.mean() * (1 + self.state["step"]), "mean": output.mean()}

    def generate(self, model, prompt):
        ids = torch.tensor([model.letters.index(letter) for letter in prompt])
        yield {"text": prompt, "output": model(ids).tolist()}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
