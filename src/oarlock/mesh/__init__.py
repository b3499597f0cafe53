"""Devices, the axes of a layout, and collectives over them."""

from oarlock.mesh.layout import Layout
from oarlock.mesh.mesh import Mesh

__all__ = ["Layout", "Mesh"]
