"""The recipe's conversations, by default those of the Capybara data set."""

from oarlock.text.chat import Chat


class Conversations(Chat):
    default_path = "hf://trl-lib/Capybara"
