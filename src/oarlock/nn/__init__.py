"""Layers for use in any model, which do what PyTorch's own cannot do on a mesh of ranks.

They communicate under context, expert or table parallelism, or fuse operators to save memory. In a
single process, and outside a run, each is an ordinary `nn.Module`.
"""

from oarlock.nn.attention import Attention, Positions
from oarlock.nn.document_mask import DocumentMask
from oarlock.nn.experts import MixtureOfExperts
from oarlock.nn.fused import Fused
from oarlock.nn.loss import LinearCrossEntropy
from oarlock.nn.table import Table
from oarlock.split.tensor import whole

__all__ = [
    "Attention",
    "DocumentMask",
    "Fused",
    "LinearCrossEntropy",
    "MixtureOfExperts",
    "Positions",
    "Table",
    "whole",
]
