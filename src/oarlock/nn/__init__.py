"""Layers that communicate or fuse, for use in any model."""

from oarlock.nn.attention import Attention, Positions
from oarlock.nn.document_mask import DocumentMask
from oarlock.nn.experts import MixtureOfExperts
from oarlock.nn.fused import Fused
from oarlock.nn.loss import LinearCrossEntropy
from oarlock.nn.table import Table

__all__ = [
    "Attention",
    "DocumentMask",
    "Fused",
    "LinearCrossEntropy",
    "MixtureOfExperts",
    "Positions",
    "Table",
]
