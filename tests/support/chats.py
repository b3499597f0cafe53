"""Conversations under a small tokenizer, and what is scored in them."""

import functools

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from oarlock.text import Chat
from oarlock.text.tokenizers import Pretrained, Subwords
from support.texts import save_records

TURNS = (
    "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{{ '<go>assistant\n' if add_generation_prompt }}"
)


@functools.cache
def tokenizer(template=TURNS):
    backend = Tokenizer.from_str(Subwords.train([" Four Six" * 9], 262).definition())
    backend.add_special_tokens(["<go>", "<end>", "</s>"])
    inner = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<end>")
    inner.chat_template = template
    return Pretrained(inner)


def scored(chat, index=0):
    """Each run of scored tokens, as text."""
    labels = chat[index]["labels"].tolist()
    runs = " ".join("|" if label < 0 else str(label) for label in labels).split("|")
    return [chat.tokenizer.decode(run.split()) for run in runs if run.strip()]


def chat_of(records, name="chat.jsonl", **arguments):
    arguments = {"tokenizer": tokenizer(), "held_out": 0} | arguments
    return Chat(save_records(name, records), **arguments)
