"""Chat and instruction data, through the tokenizer's chat template."""

from oarlock.text.chat.dataset import Chat
from oarlock.text.dataset import validation_of

__all__ = ["Chat", "validation_of"]
