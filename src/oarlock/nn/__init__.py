"""Layers that communicate or fuse, for use in any model."""

from oarlock.nn.attention import attention
from oarlock.nn.loss import LinearCrossEntropy

__all__ = ["LinearCrossEntropy", "attention"]
