"""Rows of tokens whose loss falls from the first step on."""

import torch


class Documents:
    """With `packed`, a row holds about four documents."""

    def __init__(self, vocabulary: int, length: int, packed: bool = False, rows: int = 40):
        generator = torch.Generator().manual_seed(0)
        tokens = (vocabulary ** torch.rand(rows, length + 1, generator=generator)).long() - 1
        self.fields = {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}
        if packed:
            starts = torch.rand(rows, length, generator=generator) < 3 / length
            self.fields["documents"] = starts.cumsum(1)

    def __len__(self):
        return len(self.fields["tokens"])

    def __getitem__(self, index):
        return {name: field[index] for name, field in self.fields.items()}
