"""Language models: datasets of text, a decoder, pretrained models, and generation.

`oarlock.text.blocks` and `oarlock.text.tokenizers` are public too, and no other module here is.
"""

from oarlock.text.datasets.base import IGNORED, HeldOut, source_losses
from oarlock.text.datasets.chat.dataset import Chat
from oarlock.text.datasets.corpus.dataset import Corpus
from oarlock.text.models.decoder import Decoder
from oarlock.text.models.foreign import from_pretrained
from oarlock.text.models.pretrained import language_model
from oarlock.text.readers.finding import find_files
from oarlock.text.readers.reading import read_records
from oarlock.text.readers.streams import read_lines
from oarlock.text.tasks.base import TextTask
from oarlock.text.tasks.generation import text_pieces
from oarlock.text.tasks.next_token import NextToken
from oarlock.text.tasks.sampling import Sampler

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
