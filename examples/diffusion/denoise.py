"""A diffusion model of points on a ring. It is evaluated and sampled with its averaged weights."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Ring:
    def __init__(self, size):
        angles = 2 * math.pi * torch.rand(size)
        self.points = torch.stack([angles.cos(), angles.sin()], 1)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return {"point": self.points[index]}


class Denoiser(nn.Module):
    """As the angle goes from 0 to a right one, a point turns into noise. It predicts the turn."""

    def __init__(self, width=96):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2)
        )

    def velocity(self, noisy, angle):
        return self.layers(torch.cat([noisy, angle], 1))

    def forward(self, point, context):
        # These draws are keyed on each sample's position, so no layout changes them.
        angle = context.rand(1) * math.pi / 2
        noise = context.randn(2)
        noisy = angle.cos() * point + angle.sin() * noise
        return self.velocity(noisy, angle), angle, noise


class Denoise:
    def __call__(self, output, batch):
        velocity, angle, noise = output
        return F.mse_loss(velocity, angle.cos() * noise - angle.sin() * batch["point"])

    def sample(self, model, context, points=500, turns=50):
        x = context.randn(points, 2)[0]
        turn = math.pi / 2 / turns
        for left in range(turns, 0, -1):
            velocity = model.velocity(x, x.new_full((points, 1), left * turn))
            x = math.cos(turn) * x - math.sin(turn) * velocity
        return {"off_ring": (x.norm(dim=1) - 1).abs().mean()}
