"""The `finetune` recipe: a pretrained language model, trained further on conversations.

The model and the task come from `oarlock.text`, through the `lm-pretrained` recipe. The variant
`finetune-lora` trains low-rank adapters and leaves the pretrained weights frozen.
"""

from oarlock.text import Chat

__all__ = ["Conversations"]


class Conversations(Chat):
    """A chat dataset that reads the Capybara conversations unless it is given a `path`."""

    def default_path(self) -> str:
        """Returns the address of Capybara on the Hugging Face Hub."""
        return "hf://trl-lib/Capybara"
