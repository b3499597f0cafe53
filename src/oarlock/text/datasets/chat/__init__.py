"""Chat and instruction data, through the tokenizer's chat template."""
