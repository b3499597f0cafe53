"""The config of scaling's example, a perceptron for MNIST."""

from oarlock.settings.conversion.rules import Differs, Key, Set, Translation
from oarlock.settings.conversion.trainers import scaling
from oarlock.settings.schema.base import NonNegativeFloat, NonNegativeInt, PositiveInt

# fmt: off
TRANSLATION = Translation(
    scaling.TRAINER,
    signs=["architecture.n_hidden_layers", "architecture.hidden_dim"],
    rules=[
        Set("extends", "mnist"),
        Key("architecture.hidden_dim", PositiveInt, 64),
        Key("architecture.n_hidden_layers", NonNegativeInt, 0),  # It leaves out the first.
        Set("model.hidden", lambda c: [c["architecture.hidden_dim"]]
            * (c["architecture.n_hidden_layers"] + 1)),
        Set("model.dropout", 0),
        *scaling.TRAINING,
        Key("training.weight_decay", NonNegativeFloat, 1e-4, to="optimizer.weight_decay"),
        *scaling.rate_rules("learning_rate_scheduler", lambda c: "learning_rate_scheduler"),
        *scaling.EVALUATION,
        Differs("", "scaling computes in fp16, on pixels from -1 to 1. Here it is fp32, on pixels "
                "from 0 to 1, and the layers are initialised as PyTorch does it."),
    ],
    unused=scaling.UNUSED,
)
# fmt: on
