"""A multilayer perceptron that reads handwritten digits."""

from oarlock.recipes.mnist.data import Digits
from oarlock.recipes.mnist.model import Perceptron, classify

__all__ = ["Digits", "Perceptron", "classify"]
