"""The `grpo` recipe: group relative policy optimisation of a pretrained language model.

For each prompt the model samples a group of completions, and learns to favour those whose reward is
above the group's mean. The variant `grpo-lora` trains low-rank adapters.
"""

from oarlock.recipes.grpo.data import Questions, collate
from oarlock.recipes.grpo.rewards import exact_answer
from oarlock.recipes.grpo.task import GRPO

__all__ = ["GRPO", "Questions", "collate", "exact_answer"]
