"""Two towers in the manner of CLIP: each picture must pick its caption from the whole batch."""

import torch
import torch.nn.functional as F
from torch import nn

SIDE = 8
COLOURS = 3


class Squares:
    """A noisy picture of a coloured square. Its caption is three words: colour, row and column."""

    def __init__(self, size):
        self.facts = {"words": COLOURS + 2 * SIDE}
        self.scenes = torch.stack([torch.randint(n, (size,)) for n in (COLOURS, SIDE, SIDE)], 1)

    def __len__(self):
        return len(self.scenes)

    def __getitem__(self, index):
        colour, row, column = scene = self.scenes[index]
        picture = 0.1 * torch.randn(COLOURS, SIDE, SIDE)
        picture[colour, row : row + 2, column : column + 2] += 1
        return {"picture": picture, "caption": scene + torch.tensor([0, COLOURS, COLOURS + SIDE])}


class Towers(nn.Module):
    def __init__(self, words, width=48, dropout=0.1):
        super().__init__()
        self.seeing = nn.Sequential(
            *(nn.Conv2d(COLOURS, 8, 3, padding=1), nn.GELU(), nn.Flatten()),
            *(nn.Dropout(dropout), nn.Linear(8 * SIDE**2, width)),
        )
        self.reading = nn.Sequential(nn.EmbeddingBag(words, width), nn.Linear(width, width))
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, picture, caption):
        pictures = F.normalize(self.seeing(picture))
        captions = F.normalize(self.reading(caption))
        return pictures, captions, self.log_scale.exp()


class Match:
    coupled = "all"  # It gets the outputs of the whole batch, whichever ranks and passes made them.

    def __call__(self, output, batch):
        pictures, captions, scale = output
        logits = scale * pictures @ captions.T
        is_match = (batch["caption"][:, None] == batch["caption"]).all(-1).to(logits.dtype)
        targets = is_match / is_match.sum(1, keepdim=True)
        loss = (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
        return {"loss": loss, "accuracy": is_match.gather(1, logits.argmax(1, True)).mean()}
