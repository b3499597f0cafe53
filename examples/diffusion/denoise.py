"""A diffusion model of points on a ring.

A point `x` is mixed with noise as `cos(a) x + sin(a) noise`, so it turns into pure noise as the
angle `a` goes from 0 to pi/2. The model predicts the velocity of that turn, and sampling follows
the velocity backward from noise.

It shows random numbers that do not depend on the layout, and a moving average of the weights, with
which the model is evaluated and sampled.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Ring:
    """Random points on the unit circle."""

    def __init__(self, size):
        angles = 2 * math.pi * torch.rand(size)
        self.points = torch.stack([angles.cos(), angles.sin()], 1)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return {"point": self.points[index]}


class Denoiser(nn.Module):
    """The model. It adds noise to each point, and predicts the velocity from the noisy point."""

    def __init__(self, width=96):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(3, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 2)
        )

    def velocity(self, noisy, angle):
        """Predicts the derivative of a noisy point with respect to the angle."""
        return self.layers(torch.cat([noisy, angle], 1))

    def forward(self, point, context):
        # These draws are keyed on each sample's position in the data, so no layout changes them.
        angle = context.rand(1) * math.pi / 2
        noise = context.randn(2)
        noisy = angle.cos() * point + angle.sin() * noise
        return self.velocity(noisy, angle), angle, noise


class Denoise:
    """The task: the mean squared error of the predicted velocity."""

    def __call__(self, output, batch):
        velocity, angle, noise = output
        true_velocity = angle.cos() * noise - angle.sin() * batch["point"]
        return F.mse_loss(velocity, true_velocity)

    def sample(self, model, context, points=500, turns=50):
        """Generates points at each evaluation, and logs their mean distance from the ring."""
        x = context.randn(points, 2)[0]
        turn = math.pi / 2 / turns
        for turns_left in range(turns, 0, -1):
            velocity = model.velocity(x, x.new_full((points, 1), turns_left * turn))
            x = math.cos(turn) * x - math.sin(turn) * velocity
        return {"off_ring": (x.norm(dim=1) - 1).abs().mean()}
