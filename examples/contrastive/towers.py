"""Two towers in the manner of CLIP: each picture must pick its caption from the whole batch.

It shows a loss that couples the samples of a batch, and so cannot be computed on each rank alone.
"""

import torch
import torch.nn.functional as F
from torch import nn

SIDE = 8
COLOURS = 3


class Squares:
    """Noisy pictures of a coloured square. A caption has three words: colour, row and column."""

    def __init__(self, size):
        self.facts = {"words": COLOURS + 2 * SIDE}  # `run.yaml` passes this on to the model.
        self.scenes = torch.stack([torch.randint(n, (size,)) for n in (COLOURS, SIDE, SIDE)], 1)

    def __len__(self):
        return len(self.scenes)

    def __getitem__(self, index):
        scene = self.scenes[index]
        colour, row, column = scene
        picture = 0.1 * torch.randn(COLOURS, SIDE, SIDE)
        picture[colour, row : row + 2, column : column + 2] += 1
        # Colours, rows and columns each have their own range of word ids.
        caption = scene + torch.tensor([0, COLOURS, COLOURS + SIDE])
        return {"picture": picture, "caption": caption}


class Towers(nn.Module):
    """The model. It maps pictures and captions to unit vectors, and learns a scale for logits."""

    def __init__(self, words, width=48, dropout=0.1):
        super().__init__()
        self.seeing = nn.Sequential(
            nn.Conv2d(COLOURS, 8, 3, padding=1),
            nn.GELU(),
            nn.Flatten(),
            nn.Dropout(dropout),
            nn.Linear(8 * SIDE**2, width),
        )
        self.reading = nn.Sequential(nn.EmbeddingBag(words, width), nn.Linear(width, width))
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, picture, caption):
        pictures = F.normalize(self.seeing(picture))
        captions = F.normalize(self.reading(caption))
        return pictures, captions, self.log_scale.exp()


class Match:
    """The task: cross-entropy from pictures to captions, and from captions to pictures."""

    # The task gets the outputs of the whole batch, whichever ranks and micro-batches made them.
    coupled = "all"

    def __call__(self, output, batch):
        pictures, captions, scale = output
        logits = scale * pictures @ captions.T
        # Samples may have equal captions. Those then share the target probability.
        is_match = (batch["caption"][:, None] == batch["caption"]).all(-1).to(logits.dtype)
        targets = is_match / is_match.sum(1, keepdim=True)
        loss = (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2
        accuracy = is_match.gather(1, logits.argmax(1, keepdim=True)).mean()
        return {"loss": loss, "accuracy": accuracy}
