"""The `mnist` recipe: a multilayer perceptron that classifies handwritten digits.

It shows the three things that Oarlock needs from a project, and `settings.yaml` names each of them:

- A dataset, `Digits`, whose samples are dicts of tensors.
- A model, `Perceptron`. Oarlock passes it the fields of the batch that its `forward` names.
- A task, `classify`, which turns the model's output and the batch into a loss and metrics.
"""

from oarlock.recipes.mnist.data import Digits
from oarlock.recipes.mnist.model import Perceptron, classify

__all__ = ["Digits", "Perceptron", "classify"]
