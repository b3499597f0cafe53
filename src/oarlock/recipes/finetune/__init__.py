"""A pretrained model, trained further on conversations."""

from oarlock.recipes.finetune.data import Conversations

__all__ = ["Conversations"]
