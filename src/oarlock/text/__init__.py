"""Everything for training language models, built on Oarlock's public API.

- `Corpus` and `Chat` are datasets of documents and of conversations. `HeldOut` is their validation
  split.
- `Decoder` is a Llama-style model. `language_model` and `from_pretrained` build the models of the
  `transformers` library.
- `NextToken` is the task that computes the loss and generates text.

The modules `oarlock.text.blocks` and `oarlock.text.tokenizers` are public too. No other module in
this package is.
"""

from oarlock.io.records import read_records
from oarlock.io.records.splits import find_files
from oarlock.io.records.streams import read_lines
from oarlock.text.datasets.base import IGNORED, HeldOut, source_losses
from oarlock.text.datasets.chat.dataset import Chat
from oarlock.text.datasets.corpus import Corpus
from oarlock.text.generation import Sampler, text_pieces
from oarlock.text.models.causal_lm import from_pretrained
from oarlock.text.models.decoder import Decoder
from oarlock.text.models.pretrained import language_model
from oarlock.text.tasks import NextToken, TextTask

__all__ = [
    "IGNORED",
    "Chat",
    "Corpus",
    "Decoder",
    "HeldOut",
    "NextToken",
    "Sampler",
    "TextTask",
    "find_files",
    "from_pretrained",
    "language_model",
    "read_lines",
    "read_records",
    "source_losses",
    "text_pieces",
]
