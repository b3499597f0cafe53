"""A module for each trainer, with the table that translates its config.

The defaults in the tables are the other trainer's own. In every function, `c` is its config.
"""

from oarlock.settings.conversion.trainers import (
    bst,
    scaling_mlp,
    scaling_transformer,
    torch4x,
    twhin,
)

TRANSLATIONS = (
    bst.TRANSLATION,
    twhin.TRANSLATION,
    scaling_transformer.TRANSLATION,
    scaling_mlp.TRANSLATION,
    torch4x.TRANSLATION,
)
