"""The recipe's conversations, by default those of the Capybara data set."""

from oarlock.text import Chat


class Conversations(Chat):
    def default_path(self) -> str:
        return "hf://trl-lib/Capybara"
