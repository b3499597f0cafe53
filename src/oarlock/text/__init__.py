"""Everything for training language models, built on Oarlock's public API.

- `Corpus` and `Chat` are datasets of documents and of conversations. `HeldOut` is their validation
  split.
- `Preferences` and `Prompts` are the datasets of post-training. `sample_completions`,
  `token_log_probabilities` and `collate_groups` are the parts that its tasks share.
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
from oarlock.text.datasets.preferences import Preferences
from oarlock.text.datasets.prompts import Prompts
from oarlock.text.generation import Sampler, text_pieces
from oarlock.text.groups import (
    collate_groups,
    disable_dropout,
    group_of,
    score_groups,
    token_log_probabilities,
)
from oarlock.text.models.causal_lm import from_pretrained
from oarlock.text.models.decoder import Decoder
from oarlock.text.models.pretrained import language_model
from oarlock.text.rollouts import Completion, sample_completions
from oarlock.text.tasks import NextToken, TextTask

__all__ = [
    "IGNORED",
    "Chat",
    "Completion",
    "Corpus",
    "Decoder",
    "HeldOut",
    "NextToken",
    "Preferences",
    "Prompts",
    "Sampler",
    "TextTask",
    "collate_groups",
    "disable_dropout",
    "find_files",
    "from_pretrained",
    "group_of",
    "language_model",
    "read_lines",
    "read_records",
    "sample_completions",
    "score_groups",
    "source_losses",
    "text_pieces",
    "token_log_probabilities",
]
