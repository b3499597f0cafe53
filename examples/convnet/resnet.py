"""A residual net with batch norm, on pictures of shapes that are flipped and shifted at random."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

SHAPES = ["square", "diamond", "plus", "cross"]
SIDE = 16


class Shapes:
    """Outlines of any size and colour, in noise."""

    def __init__(self, size, augment=False):
        self.labels = np.random.randint(len(SHAPES), size=size)
        self.augment = augment
        self.images = np.stack([self._draw(label) for label in self.labels])

    def _draw(self, label):
        dy, dx = abs(np.mgrid[:SIDE, :SIDE] - np.random.randint(5, 11, (2, 1, 1)))
        radius = np.random.randint(3, 6)
        reach = np.maximum(dy, dx)
        outline = [reach == radius, dy + dx == radius, dy * dx == 0, dy == dx][label]
        colour = np.random.randint(80, 156, (3, 1, 1))
        noise = np.random.randint(100, size=(3, SIDE, SIDE))
        return (colour * (outline & (reach <= radius)) + noise).astype(np.uint8)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = torch.from_numpy(self.images[index])
        if self.augment:  # The global generators are seeded for each sample, on any layout.
            image = image.flip(-1) if random.random() < 0.5 else image
            top, left = np.random.randint(5, size=2)
            image = F.pad(image, (2, 2, 2, 2))[:, top : top + SIDE, left : left + SIDE]
        return image, self.labels[index]


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = convolution(width, 2 * width, 3, stride=2)
        self.second = convolution(2 * width, 2 * width, 3)
        self.shortcut = convolution(width, 2 * width, 1, stride=2)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = convolution(3, width, 3)
        self.blocks = nn.Sequential(Block(width), Block(2 * width))
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(4 * width, len(SHAPES)))

    def forward(self, images):
        return self.head(self.blocks(F.relu(self.stem(images.float() / 255))).mean((2, 3)))


class Classify:
    def __call__(self, logits, batch):
        _, labels = batch
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"loss": F.cross_entropy(logits, labels, label_smoothing=0.1), "accuracy": accuracy}

    def predict(self, logits, batch):
        return {"shape": [SHAPES[label] for label in logits.argmax(1)]}
