"""A Wasserstein GAN with a gradient penalty, which learns a ring of eight Gaussians.

It shows two updates in one step. `run.yaml` gives each its parameters and its period, and the task
returns each one's loss under its name.
"""

import math

import torch
from torch import nn

MODES = 8
RADIUS = 2.0
SPREAD = 0.1


def centres():
    """Returns the centre of each Gaussian."""
    angles = torch.arange(MODES) * (2 * math.pi / MODES)
    return RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1)


class Ring:
    """Points from the mixture."""

    def __init__(self, size):
        self.points = centres()[torch.arange(size) % MODES] + SPREAD * torch.randn(size, 2)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return {"real": self.points[index]}


def perceptron(inputs, width, outputs):
    """Returns a network with three hidden layers."""
    hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.SiLU())]
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), *hidden, nn.Linear(width, outputs))


class Gan(nn.Module):
    """The model, which holds both networks."""

    def __init__(self, width=64, latent=2):
        super().__init__()
        self.latent = latent
        self.generator = perceptron(latent, width, 2)
        self.critic = perceptron(2, width, 1)

    def forward(self, real, context):
        """Returns generated points, and the scores that the present update needs."""
        fake = self.generator(context.randn(self.latent))
        output = {"fake": fake, "fake_score": self.critic(fake), "real_score": self.critic(real)}
        if context.update == "critic":
            between = torch.lerp(real, fake, context.rand(1)).requires_grad_()
            score = self.critic(between).sum()
            (output["slope"],) = torch.autograd.grad(score, between, create_graph=True)
        return output


def wasserstein(output, batch, penalty=0.1):
    """The task: both losses, and the share of generated points that lie near a centre."""
    critic = (output["fake_score"] - output["real_score"]).mean()
    if "slope" in output:
        critic = critic + penalty * (output["slope"].norm(dim=1) - 1).square().mean()
    distances = torch.cdist(output["fake"].detach(), centres().to(output["fake"]))
    is_near = distances.amin(1) < 3 * SPREAD
    return {
        "critic": critic,
        "generator": -output["fake_score"].mean(),
        "near_a_centre": is_near.float().mean(),
    }
