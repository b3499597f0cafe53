"""A residual network that classifies pictures of shapes.

It shows batch norm, random augmentation in the dataset, and samples that are plain tuples.
"""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SHAPES = ["square", "diamond", "plus", "cross"]
SIDE = 16


class Shapes:
    """Noisy pictures of an outline that has a random size, position and colour.

    With `augment`, a picture is flipped and shifted at random each time that it is loaded.
    """

    def __init__(self, size, augment=False):
        self.labels = np.random.randint(len(SHAPES), size=size)
        self.augment = augment
        self.images = np.stack([self._draw(label) for label in self.labels])

    def _draw(self, label):
        centre = np.random.randint(5, 11, (2, 1, 1))
        dy, dx = abs(np.mgrid[:SIDE, :SIDE] - centre)
        radius = np.random.randint(3, 6)
        distance = np.maximum(dy, dx)
        outlines = [distance == radius, dy + dx == radius, dy * dx == 0, dy == dx]  # As in SHAPES.
        mask = outlines[label] & (distance <= radius)
        colour = np.random.randint(80, 156, (3, 1, 1))
        noise = np.random.randint(100, size=(3, SIDE, SIDE))
        return (colour * mask + noise).astype(np.uint8)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = torch.from_numpy(self.images[index])
        if self.augment:
            # Oarlock seeds the global generators for each sample, so any layout gets these draws.
            if random.random() < 0.5:
                image = image.flip(-1)
            top, left = np.random.randint(5, size=2)
            image = F.pad(image, (2, 2, 2, 2))[:, top : top + SIDE, left : left + SIDE]
        return image, self.labels[index]


def convolution(inputs, outputs, size, stride=1):
    """Returns a convolution that is followed by batch norm."""
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """A residual block that halves the resolution and doubles the channels."""

    def __init__(self, width):
        super().__init__()
        self.first = convolution(width, 2 * width, 3, stride=2)
        self.second = convolution(2 * width, 2 * width, 3)
        self.shortcut = convolution(width, 2 * width, 1, stride=2)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    """The model. It takes pictures of bytes, and returns a logit for each shape."""

    def __init__(self, width=16):
        super().__init__()
        self.stem = convolution(3, width, 3)
        self.blocks = nn.Sequential(Block(width), Block(2 * width))
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(4 * width, len(SHAPES)))

    def forward(self, images):
        x = F.relu(self.stem(images.float() / 255))
        pooled = self.blocks(x).mean((2, 3))
        return self.head(pooled)


class Classify:
    """The task: cross-entropy with label smoothing, and the accuracy."""

    def __call__(self, logits, batch):
        _, labels = batch
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"loss": F.cross_entropy(logits, labels, label_smoothing=0.1), "accuracy": accuracy}

    def predict(self, logits, batch):
        """Returns the columns that `oarlock predict` writes."""
        return {"shape": [SHAPES[label] for label in logits.argmax(1)]}
