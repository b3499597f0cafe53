"""Gives a newly built model its starting weights."""

from oarlock.checkpoint.warm_start import WarmStart
from oarlock.distributed.mesh import Mesh
from oarlock.engine.building.model import ParallelModel


def initialize_weights(
    model: ParallelModel,
    warm_start: WarmStart | None,
    mesh: Mesh,
    weights_follow: bool,
    in_tiles: bool,
) -> None:
    """Loads the weights that `init_from` has, and initializes those that nothing will load.

    `weights_follow` says that the caller will load every weight from a checkpoint afterwards, so
    none is initialized. `in_tiles` is passed on to `ParallelModel.init_weights`. All ranks call
    this together.
    """
    with mesh.sync_errors():
        loaded_names = warm_start.match(model.module, model.state) if warm_start else ()
    with mesh.sync_errors():
        model.init_weights(model.state.names if weights_follow else loaded_names, in_tiles)
        if warm_start:
            warm_start.load_weights(model.state)
