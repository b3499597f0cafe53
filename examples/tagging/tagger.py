"""A token classifier from `transformers`, trained on padded batches.

The model computes its own loss, so `run.yaml` uses the built-in task `own_loss`.
"""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BertConfig, BertForTokenClassification

WORDS = 30
TAGS = 3
LONGEST = 16
PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def bert(width=32, dropout=0.1):
    """Returns a small BERT with random weights, which predicts a tag for each word."""
    config = BertConfig(
        vocab_size=WORDS,
        num_labels=TAGS,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=LONGEST,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=0,  # Without it, attention can use a fused kernel.
    )
    return BertForTokenClassification(config)


class Sentences:
    """Random sentences of varying length.

    A word's tag is its id modulo `TAGS`. A word whose id is a multiple of 5 has no tag, and so is
    not scored.
    """

    def __init__(self, size):
        lengths = torch.randint(2, LONGEST + 1, (size,)).tolist()
        self.sentences = [torch.randint(1, WORDS, (length,)) for length in lengths]

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        words = self.sentences[index]
        labels = (words % TAGS).masked_fill(words % 5 == 0, PADDING["labels"])
        return {"input_ids": words, "attention_mask": torch.ones_like(words), "labels": labels}


def pad(samples):
    """Collates samples into a batch, padding each field to the longest sentence."""
    batch = {}
    for name, padding in PADDING.items():
        sequences = [sample[name] for sample in samples]
        batch[name] = pad_sequence(sequences, batch_first=True, padding_value=padding)
    return batch
