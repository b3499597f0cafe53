"""Chat and instruction data, in which only the assistant's tokens have a loss.

A record becomes a sample in these steps:

1. `conversations` turns a record of any of the usual layouts into a list of messages.
2. `rendering` applies the tokenizer's chat template, and finds where each message has ended up.
3. `spans` works out which characters of that text the assistant has to produce.
4. `examples` tokenises the text into the cache, and truncates and packs it into samples.

`dataset.Chat` puts the steps together.
"""
